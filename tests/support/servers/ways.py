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
    "responses",
    "anthropic",
    "ollama chat",
    "ollama generate",
    "triton http",
    "triton grpc",
    "fastchat",
]
_OLLAMA_NAMES = {"max_tokens": "num_predict"}
_RESPONSES_NAMES = {"max_tokens": "max_output_tokens"}
_ANTHROPIC_NAMES = {"stop": "stop_sequences"}
_ANTHROPIC_REASONS = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length"}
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
    model: str = "test"
    key: str = ""

    @property
    def headers(self):
        return {"authorization": f"Bearer {self.key}"} if self.key else {}

    @property
    def is_chat(self):
        return self.route in ("openai chat", "responses", "anthropic", "ollama chat")

    def request(self, prompt="hi", schema=None, **sampling):
        """The path and the body. `sampling` has vLLM's names; for a chat, `prompt` may be its messages."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        given = {"messages": messages} if self.is_chat else {"prompt": prompt}
        given |= {"model": self.model, "stream": self.stream}
        constraint = {"structured_outputs": schema and {"json": schema}}
        if self.route.startswith("openai"):
            usage = {"stream_options": {"include_usage": True} if self.stream else None}
            return f"/v1/{'chat/' * self.is_chat}completions", given | usage | constraint | sampling
        if self.route == "responses":
            given["input"] = given.pop("messages")
            text = schema and {"format": {"type": "json_schema", "name": "answer", "schema": schema}}
            fields = {_RESPONSES_NAMES.get(name, name): value for name, value in sampling.items()}
            return "/v1/responses", given | {"text": text} | fields
        if self.route == "anthropic":
            output_config = schema and {"format": {"type": "json_schema", "schema": schema}}
            fields = {_ANTHROPIC_NAMES.get(name, name): value for name, value in sampling.items()}
            fields["max_tokens"] = fields.get("max_tokens") or 32_000  # it is required
            return "/v1/messages", given | {"output_config": output_config} | fields
        if self.route.startswith("ollama"):
            options = {_OLLAMA_NAMES.get(name, name): value for name, value in sampling.items()}
            return f"/api/{self.route.split()[1]}", given | {"raw": True, "format": schema, "options": options}
        if self.route == "fastchat":
            fields = {_FASTCHAT_NAMES.get(name, name): value for name, value in sampling.items()}
            return f"/worker_generate{'_stream' * self.stream}", given | {"echo": False} | constraint | fields
        body = {"text_input": prompt, "stream": self.stream, "sampling_parameters": json.dumps(constraint | sampling)}
        return f"/v2/models/{self.model}/generate{'_stream' * self.stream}", body | _TRITON_OUTPUTS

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
        if self.route == "triton grpc":
            return self.read(self.over_grpc(server, body))
        return self.read(read_events(*server.request("POST", path, body, self.headers)))

    def over_grpc(self, server, tensors):
        """The events of the reply."""
        try:
            with Stream(server.grpc_address, self.headers) as stream:
                responses = stream.ask(self.model, **tensors)
        except InferenceServerException as error:
            raise RefusedError(error.message()) from None
        firsts = ({name: value[0] for name, value in each.items() if isinstance(value, list)} for each in responses)
        return [{name: v.decode() if isinstance(v, bytes) else v for name, v in each.items()} for each in firsts]

    def read(self, events):
        last = events[-1]
        if self.route.startswith("openai"):
            choices = [choice for event in events for choice in event["choices"]]
            texts = [c.get("delta", c.get("message"))["content"] if self.is_chat else c["text"] for c in choices]
            return Answer("".join(texts), choices[-1]["finish_reason"], last["usage"]["prompt_tokens"])
        if self.route == "responses":
            return _responses_answer(events)
        if self.route == "anthropic":
            return _anthropic_answer(events)
        if self.route.startswith("ollama"):
            texts = [event["message"]["content"] if self.is_chat else event["response"] for event in events]
            return Answer("".join(texts), last["done_reason"], last.get("prompt_eval_count"))
        if self.route == "fastchat":
            assert all(last["text"].startswith(event["text"]) for event in events)
            return Answer(last["text"], last["finish_reason"], last["usage"]["prompt_tokens"])
        return Answer("".join(e["text_output"] for e in events), last["finish_reason"], last["num_input_tokens"])


def _responses_answer(events):
    response = events[-1].get("response", events[-1])
    texts = [part["text"] for item in response["output"] for part in item["content"]]
    if len(events) > 1:
        assert "".join(event.get("delta", "") for event in events) == "".join(texts)
    reason = {"completed": "stop", "incomplete": "length"}[response["status"]]
    return Answer("".join(texts), reason, response["usage"]["input_tokens"])


def _anthropic_answer(events):
    if len(events) > 1:
        blocks = [event["delta"] for event in events if event["type"] == "content_block_delta"]
        ending = events[-2]["delta"] | events[-2]
    else:
        (ending,) = events
        blocks = ending["content"]
    prompt_tokens = sum(count for name, count in ending["usage"].items() if name.endswith("input_tokens"))
    return Answer("".join(block["text"] for block in blocks), _ANTHROPIC_REASONS[ending["stop_reason"]], prompt_tokens)


def read_events(status, body):
    """The JSON objects of a reply in any framing. Any error but the request's own fails the test."""
    pieces = (piece.removeprefix(b"data: ") for piece in re.split(b"[\n\0]", body))
    events = [
        json.loads(piece) for piece in pieces if piece not in (b"", b"[DONE]") and not piece.startswith(b"event: ")
    ]
    last = events[-1]
    if status == 200 and not last.get("error") and not last.get("error_code"):
        return events
    assert status in (400, 404, 413) or last.get("error_code") in (40301, 40302, 40303), (status, last)
    error = last.get("error") or last["text"]
    raise RefusedError(error["message"] if isinstance(error, dict) else error)


def on(*words, streams=(False, True)):
    """Gives a test each `way` whose route has one of these words in its name, or every way."""
    routes = [route for route in ROUTES if not words or set(words) & set(route.split())]
    ways = [Way(route, stream) for route in routes for stream in streams]
    return pytest.mark.parametrize("way", ways, ids=lambda way: way.route + " streamed" * way.stream)
