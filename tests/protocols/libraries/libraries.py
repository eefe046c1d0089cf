"""A tool round trip and a typed result through each library, with only a base URL, a key and a model's name set.

It runs in the libraries' own environment: `python libraries.py LIBRARY URL TASK...` prints what came of each.
"""

import asyncio
import json
import sys
import traceback

from pydantic import BaseModel

MODEL = "test"
KEY = "none"
QUESTION = "What is the weather in Oslo? Use the tool, then answer in one sentence."
STORY = "Rex is a dog who is 3 years old. Give his name and age."
DESCRIPTION = "Get the current weather in a city."
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": DESCRIPTION, "parameters": PARAMETERS}

cities = []


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    cities.append(city)
    return "It is snowing, at minus 17 degrees."


class Pet(BaseModel):
    name: str
    age: int


def user(text):
    return [{"role": "user", "content": text}]


def chat_round_trip(complete):
    """`complete` gives the message that answers some messages and tools."""
    messages = user(QUESTION)
    tools = [{"type": "function", "function": FUNCTION}]
    message = complete(messages, tools)
    messages.append(message)
    for call in message.tool_calls or []:
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return complete(messages, tools).content if message.tool_calls else message.content


class OpenAIChat:
    def __init__(self, url):
        import openai

        self._completions = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY).chat.completions

    def tool(self, stream):
        def complete(messages, tools):
            if not stream:
                return self._completions.create(model=MODEL, messages=messages, tools=tools).choices[0].message
            with self._completions.stream(model=MODEL, messages=messages, tools=tools) as events:
                return events.get_final_completion().choices[0].message

        return chat_round_trip(complete)

    def typed(self, stream):
        request = {"model": MODEL, "messages": user(STORY), "response_format": Pet}
        if not stream:
            return self._completions.parse(**request).choices[0].message.parsed
        with self._completions.stream(**request) as events:
            return events.get_final_completion().choices[0].message.parsed


class OpenAIResponses:
    def __init__(self, url):
        import openai

        self._responses = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY).responses

    def _respond(self, stream, **request):
        if not stream:
            send = self._responses.parse if "text_format" in request else self._responses.create
            return send(model=MODEL, **request)
        with self._responses.stream(model=MODEL, **request) as events:
            return events.get_final_response()

    def tool(self, stream):
        tools = [{"type": "function", **FUNCTION}]
        response = self._respond(stream, input=QUESTION, tools=tools)
        results = [
            {
                "type": "function_call_output",
                "call_id": item.call_id,
                "output": get_weather(**json.loads(item.arguments)),
            }
            for item in response.output
            if item.type == "function_call"
        ]
        if results:
            response = self._respond(stream, input=results, tools=tools, previous_response_id=response.id)
        return response.output_text

    def typed(self, stream):
        return self._respond(stream, input=STORY, text_format=Pet).output_parsed


class Anthropic:
    def __init__(self, url):
        import anthropic

        self._messages = anthropic.Anthropic(base_url=url, api_key=KEY).messages

    def _answer(self, stream, **request):
        if not stream:
            send = self._messages.parse if "output_format" in request else self._messages.create
            return send(model=MODEL, max_tokens=1024, **request)
        with self._messages.stream(model=MODEL, max_tokens=1024, **request) as events:
            return events.get_final_message()

    def tool(self, stream):
        messages = user(QUESTION)
        tools = [{"name": "get_weather", "description": DESCRIPTION, "input_schema": PARAMETERS}]
        message = self._answer(stream, messages=messages, tools=tools)
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": get_weather(**block.input)}
            for block in message.content
            if block.type == "tool_use"
        ]
        if results:
            messages += [{"role": "assistant", "content": message.content}, *user(results)]
            message = self._answer(stream, messages=messages, tools=tools)
        return "".join(block.text for block in message.content if block.type == "text")

    def typed(self, stream):
        return self._answer(stream, messages=user(STORY), output_format=Pet).parsed_output


class OpenAIAgents:
    def __init__(self, url):
        self._url = url

    def _run(self, stream, prompt, **settings):
        import agents
        import openai

        async def run():
            client = openai.AsyncOpenAI(base_url=f"{self._url}/v1", api_key=KEY)
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client), tracing_disabled=True)
            agent = agents.Agent(name="assistant", model=MODEL, **settings)
            if not stream:
                return await agents.Runner.run(agent, prompt, run_config=config)
            result = agents.Runner.run_streamed(agent, prompt, run_config=config)
            async for _ in result.stream_events():
                pass
            return result

        return asyncio.run(run()).final_output

    def tool(self, stream):
        import agents

        return self._run(stream, QUESTION, tools=[agents.function_tool(get_weather)])

    def typed(self, stream):
        return self._run(stream, STORY, output_type=Pet)


class PydanticAI:
    def __init__(self, url):
        self._url = url

    def _run(self, stream, prompt, **settings):
        from pydantic_ai import Agent
        from pydantic_ai.models.openai import OpenAIResponsesModel
        from pydantic_ai.providers.openai import OpenAIProvider

        async def run():
            provider = OpenAIProvider(base_url=f"{self._url}/v1", api_key=KEY)
            agent = Agent(OpenAIResponsesModel(MODEL, provider=provider), **settings)
            if not stream:
                return (await agent.run(prompt)).output
            async with agent.run_stream(prompt) as result:
                return await result.get_output()

        return asyncio.run(run())

    def tool(self, stream):
        return self._run(stream, QUESTION, tools=[get_weather])

    def typed(self, stream):
        return self._run(stream, STORY, output_type=Pet)


class LangChain:
    def __init__(self, url):
        from langchain_openai import ChatOpenAI

        self._model = ChatOpenAI(model=MODEL, base_url=f"{url}/v1", api_key=KEY)

    def tool(self, stream):
        from langchain.agents import create_agent

        agent = create_agent(self._model, [get_weather])
        start = {"messages": user(QUESTION)}
        if not stream:
            return agent.invoke(start)["messages"][-1].text
        states = [state for mode, state in agent.stream(start, stream_mode=["messages", "values"]) if mode == "values"]
        return states[-1]["messages"][-1].text

    def typed(self, stream):
        typed = self._model.with_structured_output(Pet)
        return list(typed.stream(STORY))[-1] if stream else typed.invoke(STORY)


class LiteLLM:
    def __init__(self, url):
        self._settings = {"model": f"openai/{MODEL}", "api_base": f"{url}/v1", "api_key": KEY}

    def _complete(self, stream, **request):
        import litellm

        reply = litellm.completion(stream=stream, **self._settings, **request)
        if stream:
            reply = litellm.stream_chunk_builder(list(reply))
        return reply.choices[0].message

    def tool(self, stream):
        return chat_round_trip(lambda messages, tools: self._complete(stream, messages=messages, tools=tools))

    def typed(self, stream):
        return Pet.model_validate_json(self._complete(stream, messages=user(STORY), response_format=Pet).content)


class Instructor:
    """It runs no tools: its typed result is a call that the model has to make."""

    def __init__(self, url):
        import instructor

        self._client = instructor.from_provider(f"openai/{MODEL}", base_url=f"{url}/v1", api_key=KEY)

    def typed(self, stream):
        request = {"messages": user(STORY), "response_model": Pet}
        return list(self._client.create_partial(**request))[-1] if stream else self._client.create(**request)


class DSPy:
    """It sends tools and schemas as such only to a model whose name it knows, so the server has that name too."""

    def __init__(self, url):
        import dspy

        dspy.configure(lm=dspy.LM("openai/gpt-4o", api_base=f"{url}/v1", api_key=KEY, cache=False))

    def _run(self, stream, program, **inputs):
        import dspy

        if not stream:
            return program(**inputs)
        return list(dspy.streamify(program, async_streaming=False)(**inputs))[-1]

    def tool(self, stream):
        import dspy

        return self._run(stream, dspy.ReAct("question -> answer", [get_weather], max_iters=3), question=QUESTION).answer

    def typed(self, stream):
        import dspy

        class Extract(dspy.Signature):
            """Extract the pet from the story."""

            story: str = dspy.InputField()
            pet: Pet = dspy.OutputField()

        return self._run(stream, self.module()(Extract), story=STORY).pet

    def module(self):
        import dspy

        return dspy.ChainOfThought


class DSPyWithJson(DSPy):
    """By default a typed result is asked for as XML in free text, which the smallest models get wrong."""

    def __init__(self, url):
        import dspy

        super().__init__(url)
        dspy.configure(adapter=dspy.JSONAdapter())

    def module(self):
        import dspy

        return dspy.Predict


def outcome(task, stream):
    cities.clear()
    try:
        result = task(stream)
    except Exception:
        return {"error": traceback.format_exc()}
    return {"result": result.model_dump() if isinstance(result, BaseModel) else result, "cities": list(cities)}


if __name__ == "__main__":
    library = globals()[sys.argv[1]](sys.argv[2])
    outcomes = {}
    for name in sys.argv[3:]:
        if hasattr(library, name):
            outcomes[f"{name}, whole"] = outcome(getattr(library, name), stream=False)
            outcomes[f"{name}, streamed"] = outcome(getattr(library, name), stream=True)
    print(json.dumps(outcomes))
