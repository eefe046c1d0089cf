"""OpenAI's completions and chat, as server-sent events."""

from collections.abc import Mapping
from typing import Any

from headrace.bench.clients.client import HttpClient, ReplyError, decode
from headrace.bench.job import Job, Outcome


class OpenAiClient(HttpClient):
    """For a server that lists its models as OpenAI does."""

    async def models(self) -> list[str]:
        return [model["id"] for model in (await self._ask("GET", "/v1/models"))["data"]]


class CompletionsClient(OpenAiClient):
    default_endpoint = "/v1/completions"

    async def send(self, job: Job, outcome: Outcome) -> None:
        body = {
            "model": self.target.model,
            **self._prompt(job),
            "max_tokens": job.max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self._sampling(),
            **self.target.extra_body,
        }
        complete = False
        async for line in self._post(body):
            if not line.startswith(b"data:"):
                continue
            if line[5:].strip() == b"[DONE]":
                complete = True
                continue
            event = decode(line[5:])
            for choice in event.get("choices") or ():
                outcome.add_text(self._text(choice))
                complete = complete or bool(choice.get("finish_reason"))
            if usage := event.get("usage"):
                outcome.prompt_tokens = usage.get("prompt_tokens") or 0
                outcome.output_tokens = usage.get("completion_tokens") or 0
                outcome.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        if not complete:
            raise ReplyError("the stream ended with neither a finish reason nor [DONE]")

    def _prompt(self, job: Job) -> dict[str, Any]:
        return {"prompt": job.text}

    def _sampling(self) -> Mapping[str, Any]:
        return self.target.sampling

    def _text(self, choice: dict[str, Any]) -> str | None:
        return choice.get("text")


class ChatClient(CompletionsClient):
    default_endpoint = "/v1/chat/completions"

    def _prompt(self, job: Job) -> dict[str, Any]:
        return {"messages": job.messages, "tools": job.tools} if job.tools else {"messages": job.messages}

    def _sampling(self) -> Mapping[str, Any]:
        sampling = dict(self.target.sampling)
        if "logprobs" in sampling:
            sampling |= {"logprobs": True, "top_logprobs": sampling["logprobs"]}
        return sampling

    def _text(self, choice: dict[str, Any]) -> str | None:
        delta: dict[str, Any] = choice.get("delta") or {}
        if calls := delta.get("tool_calls"):
            functions = [call.get("function") or {} for call in calls]
            return "".join((each.get("name") or "") + (each.get("arguments") or "") for each in functions)
        return delta.get("content") or delta.get("reasoning") or delta.get("reasoning_content")
