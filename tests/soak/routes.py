"""Each way of asking a model: how a question is put, and what an event of its reply says."""

import json
from collections.abc import Callable
from typing import NamedTuple

GRPC = "grpc"


class Question(NamedTuple):
    model: str
    prompt: str
    tokens: int = 1
    schema: str | None = None  # as JSON, so that a question can be a key


class Said(NamedTuple):
    text: str = ""  # numbers are spelled out, so that they compare exactly
    ends: int = 0  # the choices that end here
    error: str | None = None
    forks: int = 0  # of a decision: each is a request to the engine
    stored_as: str | None = None


class Route(NamedTuple):
    path: str
    job: str  # of the models that it takes
    meaning: str  # routes with the same one give the same answer to a question
    ask: Callable[[Question], dict]  # greedily
    read: Callable[[dict], Said]
    streams: bool = False
    takes_schemas: bool = False
    variations: tuple[dict, ...] = ()  # fields to add to a body
    bulky: dict | None = None  # those that make a stream overfill a socket's buffers

    @property
    def is_cumulative(self):
        """Whether each event repeats the text so far."""
        return self.path.startswith("/worker")

    @property
    def has_status(self):
        """Whether a failure shows in the status of HTTP."""
        return self.path != GRPC and not self.path.startswith("/worker")

    @property
    def ends_with_done(self):
        return self.streams and self.path.endswith("completions")

    def said(self, event):
        if event.get("error_code"):
            return Said(error=event["text"])
        if error := event.get("error"):
            return Said(error=error if isinstance(error, str) else error["message"])
        return self.read(event)


_SAMPLED = {"temperature": 0.8, "top_p": 0.9}
_URGENT = {"priority": -1}
_SALTED = {"cache_salt": "salt"}


def _messages(question):
    return [{"role": "user", "content": question.prompt}]


def _schema(question):
    return question.schema and json.loads(question.schema)


def _texts(question):
    """One to three inputs. A wrong prompt stays wrong."""
    return question.prompt.split(",", 2) if isinstance(question.prompt, str) else [question.prompt]


def _generator(path, is_chat, ask, read, streams, takes_schemas=True, **others):
    return Route(path, "generate", "chat" if is_chat else "completion", ask, read, streams, takes_schemas, **others)


def _openai(path, streams):
    is_chat = "chat" in path

    def ask(question):
        body = {"model": question.model, "stream": streams, "temperature": 0, "max_tokens": question.tokens}
        if question.schema:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "a", "schema": _schema(question)}}
        return body | ({"messages": _messages(question)} if is_chat else {"prompt": question.prompt})

    def read(event):
        choices = event["choices"]
        if is_chat:
            texts = [choice["delta" if streams else "message"].get("content") or "" for choice in choices]
        else:
            texts = [choice["text"] for choice in choices]
        return Said("".join(texts), sum(bool(choice["finish_reason"]) for choice in choices))

    logprobs = {"logprobs": True, "top_logprobs": 20} if is_chat else {"logprobs": 20}
    variations = ({"n": 3, "temperature": 1}, {"stop": ["e", "12"]}, _SAMPLED, _URGENT, _SALTED, logprobs)
    return _generator(path, is_chat, ask, read, streams, variations=variations, bulky=logprobs)


def _responses(streams):
    def ask(question):
        body = {"model": question.model, "stream": streams, "temperature": 0, "store": False}
        if question.schema:
            body["text"] = {"format": {"type": "json_schema", "name": "a", "schema": _schema(question)}}
        return body | {"input": _messages(question), "max_output_tokens": question.tokens}

    def read(event):
        if streams and event["type"] not in ("response.completed", "response.incomplete"):
            return Said(event.get("delta", ""))
        response = event["response"] if streams else event
        text = "".join(part["text"] for item in response["output"] for part in item["content"])
        return Said("" if streams else text, ends=1, stored_as=response["id"] if response["store"] else None)

    return _generator("/v1/responses", True, ask, read, streams, variations=({"store": True}, _SAMPLED, _URGENT))


def _anthropic(streams):
    def ask(question):
        body = {"model": question.model, "stream": streams, "temperature": 0}
        if question.schema:
            body["output_config"] = {"format": {"type": "json_schema", "schema": _schema(question)}}
        return body | {"messages": _messages(question), "max_tokens": question.tokens}

    def read(event):
        if streams:
            return Said(event.get("delta", {}).get("text", ""), event["type"] == "message_stop")
        return Said("".join(block["text"] for block in event["content"]), bool(event["stop_reason"]))

    variations = ({"stop_sequences": ["e", "12"]}, _SAMPLED, _SALTED)
    return _generator("/v1/messages", True, ask, read, streams, variations=variations)


def _ollama(path, streams):
    is_chat = "chat" in path

    def ask(question):
        options = {"temperature": 0, "repeat_penalty": 1, "num_predict": question.tokens}
        body = {"model": question.model, "stream": streams, "options": options, "format": _schema(question)}
        return body | ({"messages": _messages(question)} if is_chat else {"prompt": question.prompt, "raw": True})

    def read(event):
        return Said(event["message"]["content"] if is_chat else event["response"], event["done"])

    return _generator(path, is_chat, ask, read, streams)


def _triton(path, streams):
    def ask(question):
        sampling = {"temperature": 0, "max_tokens": question.tokens}
        if question.schema:
            sampling["structured_outputs"] = {"json": _schema(question)}
        switches = {"stream": streams, "exclude_input_in_output": True, "return_finish_reason": True}
        return {"text_input": question.prompt, "sampling_parameters": sampling} | switches

    return _generator(path, False, ask, _read_triton, streams)


def _read_triton(event):
    has_ended = event["finish_reason"] in ("stop", "length")
    assert event.get("final", has_ended) == has_ended, "gRPC's final flag and the finish reason disagree"
    return Said(event["text_output"], has_ended)


def _fastchat(path, streams):
    def ask(question):
        body = {"model": question.model, "temperature": 0, "echo": False}
        return body | {"prompt": question.prompt, "max_new_tokens": question.tokens}

    def read(event):
        return Said(event["text"], bool(event["finish_reason"]))

    return _generator(path, False, ask, read, streams, takes_schemas=False)


def _decisions():
    choices = [{"value": value} for value in ("11", "12", "2")]
    questions = [{"type": "choice", "instructions": "Which?", "choices": choices}]

    def ask(question):
        return {"model": question.model, "input": question.prompt, "questions": questions}

    def read(event):
        return Said(json.dumps(event["answers"]), ends=1, forks=event["usage"]["output_tokens"])

    return Route("/v1/decisions", "generate", "decision", ask, read, variations=(_URGENT, _SALTED))


def _triton_embedding():
    def ask(question):
        request = json.dumps({"input": question.prompt})
        return {"text_input": "", "embedding_request": request, "return_finish_reason": True}

    return Route(GRPC, "embed", "Triton's embedding", ask, _read_triton)


def _pooling(path, job, fields, answer, variations=()):
    def ask(question):
        return {"model": question.model} | fields(_texts(question))

    def read(event):
        return Said(json.dumps(event[answer]), ends=1)

    return Route(path, job, path, ask, read, variations=variations)


def _inputs(texts):
    return {"input": texts}


def _pairs(texts):
    return {"query": "1 2 3", "queries": "1 2 3", "documents": texts}


_BOTH = (False, True)
ROUTES = [
    *(_openai(path, streams) for path in ("/v1/completions", "/v1/chat/completions") for streams in _BOTH),
    *map(_responses, _BOTH),
    *map(_anthropic, _BOTH),
    *(_ollama(path, streams) for path in ("/api/generate", "/api/chat") for streams in _BOTH),
    _triton("/v2/models/{model}/generate", streams=False),
    _triton("/v2/models/{model}/generate_stream", streams=True),
    *(_triton(GRPC, streams) for streams in _BOTH),
    _fastchat("/worker_generate", streams=False),
    _fastchat("/worker_generate_stream", streams=True),
    _decisions(),
    _pooling("/v1/embeddings", "embed", _inputs, "data", ({"encoding_format": "base64"}, _URGENT)),
    _pooling("/api/embed", "embed", lambda texts: {"input": texts, "truncate": False}, "embeddings"),
    _pooling("/worker_get_embeddings", "embed", _inputs, "embedding"),
    _triton_embedding(),
    _pooling("/rerank", "rerank", _pairs, "results", ({"top_n": 1}, _URGENT)),
    _pooling("/score", "rerank", _pairs, "data"),
    _pooling("/classify", "classify", _inputs, "data", (_URGENT,)),
]
