"""One conversation with tools on each protocol, through its real client. A new protocol is a class in `CLIENTS`."""

from functools import cache
from typing import NamedTuple

import anthropic
import ollama

WEATHER = {
    "name": "weather",
    "description": "Tells the weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 20}, "days": {"type": "integer", "maximum": 9}},
        "required": ["city"],
    },
}


class Said(NamedTuple):
    """A reply in a form that can be compared."""

    reasoning: str
    text: str
    calls: list  # each one's name and arguments
    end: str
    tokens: int


class ChatCompletions:
    def __init__(self, server):
        self.server = server
        self.history = []

    def tell(self, text):
        self.history.append({"role": "user", "content": text})

    def ask(self, stream, max_tokens):
        """What was said, and a function that adds it to the history with its argument as each call's result."""
        completions = self.server.client.chat.completions
        tools = [{"type": "function", "function": WEATHER}]
        options = {"model": "test", "messages": self.history, "tools": tools, "max_tokens": max_tokens}
        if stream:
            with completions.stream(**options, stream_options={"include_usage": True}) as events:
                reply = events.until_done().current_completion_snapshot
        else:
            reply = completions.create(**options)
        (choice,) = reply.choices
        message = choice.message
        calls = message.tool_calls or []

        def keep(result):
            self.history.append(message.model_dump())
            self.history += [{"role": "tool", "tool_call_id": call.id, "content": result} for call in calls]

        named = [(call.function.name, call.function.arguments) for call in calls]
        reasoning = getattr(message, "reasoning", "")
        return Said(reasoning, message.content or "", named, choice.finish_reason, reply.usage.completion_tokens), keep


class OllamaChat(ChatCompletions):
    def ask(self, stream, max_tokens):
        tools = [{"type": "function", "function": WEATHER}]
        with ollama.Client(self.server.url) as client:
            reply = client.chat("test", self.history, tools=tools, stream=stream, options={"num_predict": max_tokens})
            chunks = list(reply) if stream else [reply]
        thinking = "".join(chunk.message.thinking or "" for chunk in chunks)
        text = "".join(chunk.message.content or "" for chunk in chunks)
        calls = [call for chunk in chunks for call in chunk.message.tool_calls or ()]

        def keep(result):
            self.history.append({"role": "assistant", "content": text, "thinking": thinking, "tool_calls": calls})
            self.history += [{"role": "tool", "content": result, "tool_name": call.function.name} for call in calls]

        named = [(call.function.name, call.function.arguments) for call in calls]
        return Said(thinking, text, named, chunks[-1].done_reason, chunks[-1].eval_count), keep


class Responses(ChatCompletions):
    """It sends the whole history."""

    previous = None

    def ask(self, stream, max_tokens):
        responses = self.server.client.responses
        options = {"model": "test", "input": self.history, "tools": [{"type": "function", **WEATHER}]}
        options |= {"max_output_tokens": max_tokens, "previous_response_id": self.previous}
        if stream:
            with responses.stream(**options) as events:
                *progress, last = events
            reply = last.response
            deltas = [event for event in progress if event.type.endswith(".delta")]
            for item in reply.output:
                streamed = "".join(event.delta for event in deltas if event.item_id == item.id)
                assert streamed == (item.arguments if item.type == "function_call" else item.content[0].text)
        else:
            reply = responses.create(**options)
        calls = [item for item in reply.output if item.type == "function_call"]

        def keep(result):
            self.remember(reply)
            self.history += [
                {"type": "function_call_output", "call_id": each.call_id, "output": result} for each in calls
            ]

        reasoning = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
        named = [(call.name, call.arguments, call.status) for call in calls]
        return Said(reasoning, reply.output_text, named, reply.status, reply.usage.output_tokens), keep

    def remember(self, reply):
        self.history += [item.model_dump() for item in reply.output]


class StoredResponses(Responses):
    """It leaves the history to the server."""

    def remember(self, reply):
        self.previous = reply.id
        self.history = []


class AnthropicMessages(ChatCompletions):
    def ask(self, stream, max_tokens):
        tools = [
            {"name": WEATHER["name"], "description": WEATHER["description"], "input_schema": WEATHER["parameters"]}
        ]
        options = {"model": "test", "messages": self.history, "tools": tools, "max_tokens": max_tokens}
        if stream:
            with _anthropic_client(self.server.url).messages.stream(**options) as events:
                reply = events.get_final_message()
        else:
            reply = _anthropic_client(self.server.url).messages.create(**options)
        calls = [block for block in reply.content if block.type == "tool_use"]

        def keep(result):
            self.history.append({"role": "assistant", "content": reply.content})
            results = [{"type": "tool_result", "tool_use_id": call.id, "content": result} for call in calls]
            if results:
                self.history.append({"role": "user", "content": results})

        thinking = "".join(block.thinking for block in reply.content if block.type == "thinking")
        text = "".join(block.text for block in reply.content if block.type == "text")
        named = [(call.name, call.input) for call in calls]
        return Said(thinking, text, named, reply.stop_reason, reply.usage.output_tokens), keep


@cache  # making one is slow
def _anthropic_client(url):
    return anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, timeout=120)


CLIENTS = [ChatCompletions, Responses, StoredResponses, AnthropicMessages, OllamaChat]
