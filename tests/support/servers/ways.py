"""Every way to ask for text, behind one call, for what must hold on all of them."""

import json
import re
from typing import NamedTuple

import pytest
from tritonclient.utils import InferenceServerException

from tests.support.servers.triton import Stream

ROUTES = [
    "openai chat",
    "openai completions",
    "ollama chat",
    "ollama generate",
    "triton http",
    "triton grpc",
    "fastchat",
]
_OLLAMA_NAMES = {"max_tokens": "num_predict"}
_FASTCHAT_NAMES = {"max_tokens": "max_new_tokens"}
_TRITON_OUTPUTS = {"return_finish_reason": True, "return_num_input_tokens": True, "exclude_input_in_output": True}


class Answer(NamedTuple):
    text: str
    finish_reason: str
    prompt_tokens: int


class RefusedError(Exception):
    """The server blamed the request, in the protocol's own form."""


class Way(NamedTuple):
    route: str
    stream: bool

    @property
    def is_chat(self):
        return self.route.endswith("chat") and self.route != "fastchat"

    def request(self, prompt="hi", schema=None, **sampling):
        """The path and the body. `sampling` has vLLM's names; for a chat, `prompt` may be its messages."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        given = {"messages": messages} if self.is_chat else {"prompt": prompt}
        given |= {"model": "test", "stream": self.stream}
        constraint = {"structured_outputs": schema and {"json": schema}}
        if self.route.startswith("openai"):
            usage = {"stream_options": {"include_usage": True} if self.stream else None}
            return f"/v1/{'chat/' * self.is_chat}completions", given | usage | constraint | sampling
        if self.route.startswith("ollama"):
            options = {_OLLAMA_NAMES.get(name, name): value for name, value in sampling.items()}
            return f"/api/{self.route.split()[1]}", given | {"raw": True, "format": schema, "options": options}
        if self.route == "fastchat":
            fields = {_FASTCHAT_NAMES.get(name, name): value for name, value in sampling.items()}
            return f"/worker_generate{'_stream' * self.stream}", given | {"echo": False} | fields
        body = {"text_input": prompt, "stream": self.stream, "sampling_parameters": json.dumps(constraint | sampling)}
        return f"/v2/models/test/generate{'_stream' * self.stream}", body | _TRITON_OUTPUTS

    def start(self, server, prompt="hi", **fields):
        """A client that has sent its request and reads nothing. It leaves with its `with` block."""
        path, body = self.request(prompt, **fields)
        if self.route != "triton grpc":
            return server.post_without_reading(path, body)
        stream = Stream(server.grpc_address)
        stream.send(**body)
        return stream

    def ask(self, server, prompt="hi", **fields):
        path, body = self.request(prompt, **fields)
        events = (
            _over_grpc(server, body)
            if self.route == "triton grpc"
            else read_events(*server.request("POST", path, body))
        )
        last = events[-1]
        if self.route.startswith("openai"):
            choices = [choice for event in events for choice in event["choices"]]
            texts = [c.get("delta", c.get("message"))["content"] if self.is_chat else c["text"] for c in choices]
            return Answer("".join(texts), choices[-1]["finish_reason"], last["usage"]["prompt_tokens"])
        if self.route.startswith("ollama"):
            texts = [event["message"]["content"] if self.is_chat else event["response"] for event in events]
            return Answer("".join(texts), last["done_reason"], last.get("prompt_eval_count"))
        if self.route == "fastchat":
            assert all(last["text"].startswith(event["text"]) for event in events)
            return Answer(last["text"], last["finish_reason"], last["usage"]["prompt_tokens"])
        return Answer("".join(e["text_output"] for e in events), last["finish_reason"], last["num_input_tokens"])


def read_events(status, body):
    """The JSON objects of a reply in any framing. Any error but the request's own fails the test."""
    pieces = (piece.removeprefix(b"data: ") for piece in re.split(b"[\n\0]", body))
    events = [json.loads(piece) for piece in pieces if piece not in (b"", b"[DONE]")]
    last = events[-1]
    if status == 200 and not last.get("error") and not last.get("error_code"):
        return events
    assert status in (400, 404, 413) or last.get("error_code") in (40301, 40302, 40303), (status, last)
    error = last.get("error") or last["text"]
    raise RefusedError(error["message"] if isinstance(error, dict) else error)


def _over_grpc(server, tensors):
    try:
        with Stream(server.grpc_address) as stream:
            responses = stream.ask(**tensors)
    except InferenceServerException as error:
        raise RefusedError(error.message()) from None
    elements = ({name: value[0] for name, value in each.items() if isinstance(value, list)} for each in responses)
    return [{name: v.decode() if isinstance(v, bytes) else v for name, v in each.items()} for each in elements]


def on(*words, streams=(False, True)):
    """Gives a test each `way` whose route has one of these words in its name, or every way."""
    routes = [route for route in ROUTES if not words or set(words) & set(route.split())]
    ways = [Way(route, stream) for route in routes for stream in streams]
    return pytest.mark.parametrize("way", ways, ids=lambda way: way.route + " streamed" * way.stream)
