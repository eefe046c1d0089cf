"""What chat and generate share: running a prompt, and the objects of its reply."""

import json
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from headrace.errors import InvalidRequestError
from headrace.inputs.prompts import Prompt
from headrace.outputs import CompletionOutput, RequestOutput
from headrace.protocols.http import Exchange, StreamFormat
from headrace.protocols.logprobs import token_entries
from headrace.protocols.ollama.model import OllamaModel
from headrace.protocols.ollama.requests import Request
from headrace.sampling import SamplingParams
from headrace.text.bounded_json import load_json
from headrace.text.reply_parser import Reply, ReplyParser, ToolCall

Json = dict[str, Any]
Form = Callable[[str, Json], Json]  # a route's own fields for some text, and for the thinking and calls beside it

LINES = StreamFormat(b"application/x-ndjson", b"", b"\n")


@dataclass
class Answer:
    exchange: Exchange
    model: OllamaModel
    request: Request
    form: Form
    _start: float = field(default_factory=time.monotonic)

    async def loaded(self) -> None:
        """The reply to a request with nothing to answer, which asks Ollama to load or unload the model."""
        await self.model.llm.check_health()
        reason = "unload" if self.request.unloads else "load"
        await self.exchange.reply(self._object(Reply()) | {"done": True, "done_reason": reason})

    async def run(self, prompt: Prompt, params: SamplingParams, closing: Callable[[list[int]], Json]) -> None:
        """`closing` gives the route's own fields of the last object, from the tokens that were generated."""
        parser = ReplyParser(prompt.reply)
        pieces: list[ToolCall] = []
        tokens: list[int] = []
        with await self.model.llm.add_request(f"ollama-{secrets.token_hex(16)}", prompt, params) as mailbox:
            if self.request.stream:
                await mailbox.admitted()  # so that a refusal sets the status
                await self.exchange.start_stream(LINES)
            async for output in mailbox:
                (choice,) = output.outputs
                news = parser.push(choice.text, last=output.finished)
                pieces += news.calls
                tokens += choice.token_ids
                calls: list[Json] = []
                if output.finished:
                    calls, unsendable = _whole_calls(pieces)
                    news.content += unsendable
                chunk = self._object(news, calls) | self._logprobs(choice)
                if self.request.stream and (news.content or news.reasoning or calls or choice.logprobs):
                    await self.exchange.write(await LINES.long_event(chunk) if choice.logprobs else LINES.event(chunk))
        ending = self._ending(output, len(tokens)) | closing(tokens)
        if self.request.stream:
            await self.exchange.write(LINES.event(self._object(Reply()) | ending))
        else:
            await self.exchange.reply(chunk | ending)

    def _object(self, news: Reply, calls: list[Json] | None = None) -> Json:
        beside: Json = {"tool_calls": calls} if calls else {}
        if news.reasoning and self.request.think is not False:
            beside["thinking"] = news.reasoning
        head = {"model": self.request.model, "created_at": datetime.now(timezone.utc)}
        return head | self.form(news.content, beside) | {"done": False}

    def _logprobs(self, choice: CompletionOutput) -> Json:
        if not choice.logprobs:
            return {}
        top, vocabulary = self.request.top_logprobs, self.model.llm.vocabulary
        return {"logprobs": token_entries(choice.token_ids, choice.logprobs, top, vocabulary)}

    def _ending(self, output: RequestOutput, generated: int) -> Json:
        times = output.metrics
        return {
            "done": True,
            "done_reason": output.outputs[0].finish_reason,
            "total_duration": _nanoseconds(self._start, time.monotonic()),
            "load_duration": _nanoseconds(self._start, times.first_scheduled_time),
            "prompt_eval_count": len(output.prompt_token_ids),
            "prompt_eval_duration": _nanoseconds(times.first_scheduled_time, times.first_token_time),
            "eval_count": generated,
            "eval_duration": _nanoseconds(times.first_token_time, times.finished_time),
        }


def _nanoseconds(start: float | None, end: float | None) -> int:
    """Never 0, as clients divide by it."""
    return 1 if start is None or end is None else max(1, int((end - start) * 1e9))


def _whole_calls(pieces: list[ToolCall]) -> tuple[list[Json], str]:
    """A call whose arguments are cut off or are no object cannot be sent as one, so this also gives their text."""
    texts: defaultdict[int, list[str]] = defaultdict(list)
    for piece in pieces:
        texts[piece.index].append(piece.arguments)
    calls: list[Json] = []
    unsendable = ""
    for head in (piece for piece in pieces if piece.name):
        text = "".join(texts[head.index])
        try:
            arguments = load_json(text, "arguments")
        except InvalidRequestError:
            arguments = None
        if isinstance(arguments, dict):
            function = {"index": len(calls), "name": head.name, "arguments": arguments}
            calls.append({"id": f"call_{secrets.token_hex(4)}", "function": function})
        else:
            unsendable += f'{{"name": {json.dumps(head.name)}, "arguments": {text}'
    return calls, unsendable
