"""A running request, read as events."""

import secrets
from collections.abc import AsyncIterator

import msgspec

from headrace.chat.events import End, Event
from headrace.chat.labels import LabelBox, LabelledPrompt
from headrace.chat.parser import ReplyParser
from headrace.delivery.mailbox import Mailbox
from headrace.inputs.prompts import Prompt
from headrace.llm.async_llm import AsyncLLM
from headrace.outputs import CompletionOutput, PositionLogprobs
from headrace.sampling import SamplingParams


class Delta(msgspec.Struct, gc=False):
    """What one choice has gained. There may be no events, while text is held back."""

    events: list[Event]
    tokens: CompletionOutput  # for the choice's index, token ids and log probabilities


class Reply:
    """`async for deltas in reply` gives what came since the last read; leaving its `with` block aborts the request.

    With `RequestOutputKind.DELTA` that is a stream, and with `FINAL_ONLY` all comes at once.
    """

    def __init__(self, prompt: Prompt, mailbox: Mailbox | LabelBox) -> None:
        self.prompt_tokens = len(prompt.token_ids)
        self.cached_tokens = 0  # known from the first read on
        self.completion_tokens = 0  # of all choices, so far
        self.metrics = mailbox.metrics
        self.prompt_logprobs: list[PositionLogprobs | None] | None = None  # if they were asked for
        self.finished = False  # all has been read
        self._format = prompt.reply
        self._mailbox = mailbox
        self._parsers: dict[int, ReplyParser] = {}  # for each choice that has begun

    @classmethod
    async def start(cls, llm: AsyncLLM, prompt: Prompt, params: SamplingParams, priority: int = 0) -> "Reply":
        """A `max_tokens` beyond the context is cut to fit."""
        if isinstance(prompt, LabelledPrompt):
            return cls(prompt, LabelBox(prompt, params))
        mailbox = await llm.add_request(f"chat-{secrets.token_hex(16)}", prompt, params, priority=priority)
        return cls(prompt, mailbox)

    def __enter__(self) -> "Reply":
        return self

    def __exit__(self, *_: object) -> None:
        self._mailbox.__exit__()

    async def admitted(self) -> None:
        """Wait for this before a stream's first byte, so that a refusal sets the status."""
        await self._mailbox.admitted()

    @property
    def unenforced(self) -> tuple[str, ...]:
        """The keywords of the request's schemas that do not bind the reply. Known once it is admitted."""
        return self._mailbox.unenforced

    async def read(self) -> list[Delta]:
        """Wait for news. Cancelling the wait, as for a ping, loses nothing."""
        output = await self._mailbox.get()
        self.finished = output.finished
        self.prompt_logprobs = output.prompt_logprobs
        self.cached_tokens = output.num_cached_tokens
        return [self._delta(tokens) for tokens in output.outputs]

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        while not self.finished:
            yield await self.read()

    async def events(self) -> list[Event]:
        """All that are left, for a request with one choice."""
        return [event async for deltas in self for delta in deltas for event in delta.events]

    def _delta(self, tokens: CompletionOutput) -> Delta:
        self.completion_tokens += len(tokens.token_ids)
        parser = self._parsers.get(tokens.index)
        if parser is None:
            parser = self._parsers[tokens.index] = ReplyParser(self._format)
        reason = tokens.finish_reason
        events = parser.push(tokens.text, last=reason is not None)
        if reason is not None:
            ends_with_calls = reason == "stop" and parser.called
            events.append(End("tool_calls" if ends_with_calls else reason, tokens.stop_reason))
        return Delta(events, tokens)
