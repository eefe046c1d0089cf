"""Each way of asking for text: how a question is put, and what an event of its reply says."""

from collections.abc import Callable
from typing import NamedTuple


class Said(NamedTuple):
    text: str = ""
    ends: int = 0  # the choices that end here
    error: str | None = None


class Route(NamedTuple):
    path: str
    streams: bool
    ask: Callable[[str, object], dict]  # a greedy request for this prompt and this many tokens
    read: Callable[[dict], Said]
    chat: bool = False
    cumulative: bool = False  # each event repeats the text so far


def _openai(path, streams):
    chat = "chat" in path

    def ask(prompt, tokens):
        question = {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
        return {"model": "test", "stream": streams, "temperature": 0, "max_tokens": tokens} | question

    def read(event):
        if "error" in event:
            return Said(error=event["error"]["message"])
        choices = event["choices"]
        texts = [each["delta" if streams else "message"].get("content") if chat else each["text"] for each in choices]
        return Said("".join(filter(None, texts)), sum(bool(each["finish_reason"]) for each in choices))

    return Route(path, streams, ask, read, chat)


def _triton(path, streams):
    def ask(prompt, tokens):
        switches = {"stream": streams, "exclude_input_in_output": True, "return_finish_reason": True}
        return {"text_input": prompt, "sampling_parameters": {"temperature": 0, "max_tokens": tokens}} | switches

    def read(event):
        if "error" in event:
            return Said(error=event["error"])
        ended = event["finish_reason"] in ("stop", "length")
        assert event.get("final", ended) == ended, "gRPC's final flag and the finish reason disagree"
        return Said(event["text_output"], ended)

    return Route(path, streams, ask, read)


def _ollama(path, streams):
    chat = "chat" in path

    def ask(prompt, tokens):
        question = {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt, "raw": True}
        options = {"temperature": 0, "repeat_penalty": 1, "num_predict": tokens}
        return {"model": "test", "stream": streams, "options": options} | question

    def read(event):
        if "error" in event:
            return Said(error=event["error"])
        return Said(event["message"]["content"] if chat else event["response"], event["done"])

    return Route(path, streams, ask, read, chat)


def _fastchat(path, streams):
    def ask(prompt, tokens):
        return {"prompt": prompt, "temperature": 0, "max_new_tokens": tokens, "echo": False}

    def read(event):
        return Said(error=event["text"]) if event["error_code"] else Said(event["text"], bool(event["finish_reason"]))

    return Route(path, streams, ask, read, cumulative=True)


GRPC = "grpc"
ROUTES = [
    *(_openai(path, streams) for path in ("/v1/completions", "/v1/chat/completions") for streams in (False, True)),
    *(_ollama(path, streams) for path in ("/api/generate", "/api/chat") for streams in (False, True)),
    _triton("/v2/models/test/generate", streams=False),
    _triton("/v2/models/test/generate_stream", streams=True),
    _triton(GRPC, streams=False),
    _triton(GRPC, streams=True),
    _fastchat("/worker_generate", streams=False),
    _fastchat("/worker_generate_stream", streams=True),
]
