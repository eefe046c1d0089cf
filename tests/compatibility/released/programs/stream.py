import asyncio

from headrace import AsyncEngineArgs, AsyncLLM, RequestOutputKind, SamplingParams

llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model="HuggingFaceTB/SmolLM2-135M-Instruct"))


async def main():
    params = SamplingParams(max_tokens=40, output_kind=RequestOutputKind.DELTA)
    async for output in llm.generate("Once upon a time", params, request_id="story"):
        print(output.outputs[0].text, end="", flush=True)


asyncio.run(main())
