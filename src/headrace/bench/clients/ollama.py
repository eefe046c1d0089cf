"""Ollama's chat, as lines of JSON."""

from typing import Any

from headrace.bench.clients.client import HttpClient, ReplyError, decode
from headrace.bench.job import Job, Outcome


class OllamaClient(HttpClient):
    default_endpoint = "/api/chat"

    async def models(self) -> list[str]:
        return [model["name"] for model in (await self._ask("GET", "/api/tags"))["models"]]

    async def send(self, job: Job, outcome: Outcome) -> None:
        done = False
        async for line in self._post(self._body(job)):
            if not line.strip():
                continue
            event = decode(line)
            message = event.get("message") or {}
            outcome.add_text(message.get("content") or message.get("thinking"))
            done = event.get("done", False)
            if done:
                outcome.prompt_tokens = event.get("prompt_eval_count", 0)
                outcome.output_tokens = event.get("eval_count", 0)
        if not done:
            raise ReplyError("the stream ended before it said `done`")

    def _body(self, job: Job) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.target.model, "messages": job.messages}
        if job.tools:
            body["tools"] = job.tools
        options = {"num_predict": job.max_tokens, **self.target.sampling}
        options.pop("ignore_eos", None)  # Ollama has no such option, and logs each one that it does not know
        if "repetition_penalty" in options:
            options["repeat_penalty"] = options.pop("repetition_penalty")
        if "logprobs" in options:
            body |= {"logprobs": True, "top_logprobs": options.pop("logprobs")}
        extra = self.target.extra_body
        return {**body, **extra, "options": {**options, **extra.get("options", {})}}
