"""What chat and generate share: running a prompt, and the objects of its reply."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timezone

from headrace.chat.events import Call, End, Event, Reasoning, Text, parts_of
from headrace.chat.reply import Reply
from headrace.inputs.prompts import Prompt
from headrace.outputs import CompletionOutput
from headrace.protocols import Json
from headrace.protocols.http import Exchange, StreamFormat
from headrace.protocols.logprobs import token_entries
from headrace.protocols.ollama.model import OllamaModel, load_or_unload
from headrace.protocols.ollama.requests import Request
from headrace.receipt import arrival_time
from headrace.registry import Registry
from headrace.sampling import SamplingParams
from headrace.text.bounded_json import load_json

Form = Callable[[str, Json], Json]  # a route's own fields for some text, and for the thinking and calls beside it

LINES = StreamFormat(b"application/x-ndjson", b"", b"\n")


async def answer_nothing(registry: Registry, exchange: Exchange, request: Request, form: Form) -> None:
    """A request with nothing to answer loads or unloads its model."""
    reason = await load_or_unload(registry, exchange, request)
    head = {"model": request.model, "created_at": datetime.now(timezone.utc)}
    await exchange.reply(head | form("", {}) | {"done": True, "done_reason": reason})


@dataclass
class Answer:
    exchange: Exchange
    model: OllamaModel
    request: Request
    form: Form
    _start: float = field(default_factory=lambda: arrival_time.get(time.monotonic()))

    async def run(self, prompt: Prompt, params: SamplingParams, closing: Callable[[list[int]], Json]) -> None:
        """`closing` gives the route's own fields of the last object, from the tokens that were generated."""
        of_calls: list[Event] = []
        tokens: list[int] = []
        with await Reply.start(self.model.llm, prompt, params) as reply:
            await reply.admitted()  # so that a refusal sets the status
            self.exchange.report_unenforced(reply.unenforced)
            if self.request.stream:
                await self.exchange.start_stream(LINES)
            while not reply.finished:
                (delta,) = await reply.read()
                tokens += delta.tokens.token_ids
                text = ""
                thinking = ""
                calls: list[Json] = []
                for event in delta.events:
                    if isinstance(event, Text):
                        text += event.text
                    elif isinstance(event, Reasoning):
                        thinking += event.text
                    elif isinstance(event, End):
                        calls, unsendable = _whole_calls(of_calls)
                        text += unsendable
                    else:
                        of_calls.append(event)
                chunk = self._object(text, thinking, calls) | self._logprobs(delta.tokens)
                if self.request.stream and delta.tokens.logprobs:
                    await self.exchange.write(await LINES.long_event(chunk))
                elif self.request.stream and (text or thinking or calls):
                    await self.exchange.write(LINES.event(chunk))
        ending = self._ending(reply, delta.tokens) | closing(tokens)
        if self.request.stream:
            await self.exchange.write(LINES.event(self._object() | ending))
        else:
            await self.exchange.reply(chunk | ending)

    def _object(self, text: str = "", thinking: str = "", calls: list[Json] | None = None) -> Json:
        beside: Json = {"tool_calls": calls} if calls else {}
        if thinking and self.request.think is not False:
            beside["thinking"] = thinking
        head = {"model": self.request.model or self.model.served.names[0], "created_at": datetime.now(timezone.utc)}
        return head | self.form(text, beside) | {"done": False}

    def _logprobs(self, choice: CompletionOutput) -> Json:
        if not choice.logprobs:
            return {}
        top = self.request.top_logprobs
        return {"logprobs": token_entries(choice.token_ids, choice.logprobs, top, self.model.llm.vocabulary)}

    def _ending(self, reply: Reply, last: CompletionOutput) -> Json:
        times = reply.metrics
        return {
            "done": True,
            "done_reason": last.finish_reason,
            "total_duration": _nanoseconds(self._start, time.monotonic()),
            "load_duration": _nanoseconds(self._start, times.first_scheduled_time),
            "prompt_eval_count": reply.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(times.first_scheduled_time, times.first_token_time),
            "eval_count": reply.completion_tokens,
            "eval_duration": _nanoseconds(times.first_token_time, times.finished_time),
        }


def _nanoseconds(start: float | None, end: float | None) -> int:
    """Never 0, as clients divide by it."""
    return 1 if start is None or end is None else max(1, int((end - start) * 1e9))


def _whole_calls(events: list[Event]) -> tuple[list[Json], str]:
    """A call whose arguments are cut off or are no object cannot be sent as one, so this also gives their text."""
    calls: list[Json] = []
    unsendable = ""
    for call in parts_of(events):
        assert isinstance(call, Call)
        if call.complete:
            function = {"index": len(calls), "name": call.name, "arguments": load_json(call.arguments, "arguments")}
            calls.append({"id": f"call_{secrets.token_hex(4)}", "function": function})
        else:
            unsendable += call.as_text()
    return calls, unsendable
