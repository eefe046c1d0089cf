"""One conversation with tools on each protocol, through its real client. A new protocol is a class in `CLIENTS`."""

from typing import NamedTuple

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


CLIENTS = [ChatCompletions, OllamaChat]
