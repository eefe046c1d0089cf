"""Triton's `generate_stream`, with the tensors of its vLLM back end."""

import json

from headrace.bench.clients.client import HttpClient, ReplyError, Target, decode
from headrace.bench.job import Job, Outcome


def input_tensors(target: Target, job: Job) -> dict[str, str | bool]:
    return {
        "text_input": job.text,
        "stream": True,
        "sampling_parameters": json.dumps({"max_tokens": job.max_tokens, **target.sampling, **target.extra_body}),
        "exclude_input_in_output": True,
        "return_finish_reason": True,
        "return_num_input_tokens": True,
        "return_num_output_tokens": True,
    }


class TritonHttpClient(HttpClient):
    default_endpoint = "/v2/models/{model}/generate_stream"

    async def models(self) -> list[str]:
        return [model["name"] for model in await self._ask("POST", "/v2/repository/index")]

    async def send(self, job: Job, outcome: Outcome) -> None:
        reason = None
        async for line in self._post(input_tensors(self.target, job)):
            if line.startswith(b"data:"):
                event = decode(line[5:])
                outcome.add_text(event.get("text_output"))
                outcome.prompt_tokens = event.get("num_input_tokens", 0)
                outcome.output_tokens += event.get("num_output_tokens", 0)
                reason = event.get("finish_reason")
        if reason == "None":  # the protocol has no other mark of the end
            raise ReplyError("the stream ended without a finish reason")
