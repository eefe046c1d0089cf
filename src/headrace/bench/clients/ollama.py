"""Ollama's chat, as lines of JSON."""

from headrace.bench.clients.client import HttpClient, ReplyError, decode
from headrace.bench.job import Job, Outcome


class OllamaClient(HttpClient):
    default_endpoint = "/api/chat"

    async def models(self) -> list[str]:
        return [model["name"] for model in (await self._ask("GET", "/api/tags"))["models"]]

    async def send(self, job: Job, outcome: Outcome) -> None:
        # Ollama has no way to ignore the end of an answer, and logs each option that it does not know.
        sampling = {name: value for name, value in self.target.sampling.items() if name != "ignore_eos"}
        extra = self.target.extra_body
        options = {"num_predict": job.max_tokens, **sampling, **extra.get("options", {})}
        done = False
        async for line in self._post(
            {"model": self.target.model, "messages": job.messages, **extra, "options": options}
        ):
            if not line.strip():
                continue
            event = decode(line)
            message = event.get("message") or {}
            outcome.add_text(message.get("content") or message.get("thinking"))
            if done := event.get("done", False):
                outcome.prompt_tokens = event.get("prompt_eval_count", 0)
                outcome.output_tokens = event.get("eval_count", 0)
        if not done:
            raise ReplyError("the stream ended before it said `done`")
