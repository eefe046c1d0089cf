"""The routes that embed, score or classify. A reply comes whole, with a result for each input."""

from typing import Any, ClassVar

from headrace.bench.clients.client import ReplyError, decode
from headrace.bench.clients.openai import OpenAiClient
from headrace.bench.job import Job, Outcome

QUERY = "Which text is about the same thing as this question?"


class EmbeddingsClient(OpenAiClient):
    default_endpoint = "/v1/embeddings"
    results_field: ClassVar[str] = "data"

    async def send(self, job: Job, outcome: Outcome) -> None:
        body = {"model": self.target.model, **self._inputs(job.inputs), **self.target.extra_body}
        reply = decode(b"".join([line async for line in self._post(body)]))
        outcome.results = len(reply[self.results_field])
        if not outcome.results:
            raise ReplyError("the reply held no results")
        usage = reply.get("usage") or {}
        outcome.prompt_tokens = usage.get("prompt_tokens") or usage.get("total_tokens") or 0

    def _inputs(self, texts: list[str]) -> dict[str, Any]:
        return {"input": texts}


class ClassifyClient(EmbeddingsClient):
    default_endpoint = "/classify"


class ScoreClient(EmbeddingsClient):
    default_endpoint = "/v1/score"

    def _inputs(self, texts: list[str]) -> dict[str, Any]:
        return {"text_1": QUERY, "text_2": texts}


class RerankClient(EmbeddingsClient):
    default_endpoint = "/v1/rerank"
    results_field = "results"

    def _inputs(self, texts: list[str]) -> dict[str, Any]:
        return {"query": QUERY, "documents": texts}
