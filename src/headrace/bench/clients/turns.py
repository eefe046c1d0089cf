"""OpenAI's Responses and Anthropic's Messages, whose events each name their type."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

from headrace.bench.clients.client import ReplyError, decode
from headrace.bench.clients.openai import OpenAiClient
from headrace.bench.job import Job, Message, Outcome, text_of

Json = dict[str, Any]


class _TurnClient(OpenAiClient):
    async def _events(self, fields: Json) -> AsyncIterator[Json]:
        body = {"model": self.target.model, "stream": True, **fields, **self.target.sampling, **self.target.extra_body}
        async for line in self._post(body):
            if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                yield decode(line[5:])


class ResponsesClient(_TurnClient):
    default_endpoint = "/v1/responses"

    async def send(self, job: Job, outcome: Outcome) -> None:
        fields: Json = {"input": _as_text(job.messages), "max_output_tokens": job.max_tokens, "store": False}
        if job.tools:
            fields["tools"] = [{"type": "function", **_function_of(tool)} for tool in job.tools]
        usage = None
        async for event in self._events(fields):
            kind = event["type"]
            if kind.endswith(".delta"):
                outcome.add_text(event["delta"])
            elif kind in ("response.completed", "response.incomplete"):
                usage = event["response"].get("usage") or {}
            elif kind in ("response.failed", "error"):
                error = event["response"]["error"] if kind == "response.failed" else event
                raise ReplyError(f"the server reported an error: {error['message'][:200]}")
        if usage is None:
            raise ReplyError("the stream ended before the response did")
        outcome.prompt_tokens = usage.get("input_tokens") or 0
        outcome.output_tokens = usage.get("output_tokens") or 0
        outcome.cached_tokens = (usage.get("input_tokens_details") or {}).get("cached_tokens")


class MessagesClient(_TurnClient):
    default_endpoint = "/v1/messages"

    async def send(self, job: Job, outcome: Outcome) -> None:
        usage: Json = {}
        complete = False
        async for event in self._events(self._fields(job)):
            kind = event["type"]
            if kind == "content_block_delta":
                delta = event["delta"]
                outcome.add_text(delta.get("text") or delta.get("thinking") or delta.get("partial_json"))
            elif kind in ("message_start", "message_delta"):
                counts = event.get("message", event).get("usage") or {}
                usage |= {name: count for name, count in counts.items() if count is not None}
            elif kind == "message_stop":
                complete = True
        if not complete:
            raise ReplyError("the stream ended before message_stop")
        outcome.prompt_tokens = sum(count for name, count in usage.items() if name.endswith("input_tokens"))
        outcome.output_tokens = usage.get("output_tokens", 0)
        outcome.cached_tokens = usage.get("cache_read_input_tokens")

    def _fields(self, job: Job) -> Json:
        turns = _as_text(message for message in job.messages if message["role"] != "system")
        fields: Json = {"messages": turns, "max_tokens": job.max_tokens}
        if system := [message["content"] for message in job.messages if message["role"] == "system"]:
            fields["system"] = "\n\n".join(system)
        if job.tools:
            fields["tools"] = [_as_anthropics(_function_of(tool)) for tool in job.tools]
        return fields


def _as_text(messages: Iterable[Message]) -> list[Message]:
    """Earlier calls of tools, and their results, go as plain text of about the same length."""
    return [{"role": "user" if each["role"] == "tool" else each["role"], "content": text_of(each)} for each in messages]


def _function_of(tool: Json) -> Json:
    function: Json = tool.get("function", tool)
    return function


def _as_anthropics(function: Json) -> Json:
    schema = function.get("parameters") or {"type": "object"}
    return {"name": function["name"], "description": function.get("description", ""), "input_schema": schema}
