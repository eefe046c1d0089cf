"""Where a request's output waits for its reader."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import cached_property

from headrace.delivery.choice import Choice
from headrace.delivery.holdback import Holdback
from headrace.delivery.prompt_scores import PromptScores
from headrace.engine.messages import Update
from headrace.errors import GenerationError, InvalidRequestError
from headrace.inputs.prompts import Prompt
from headrace.outputs import RequestMetrics, RequestOutput
from headrace.sampling import RequestOutputKind, SamplingParams
from headrace.text.vocabulary import Vocabulary


class Mailbox:
    """Holds state, not a queue: whatever arrives between two reads merges into one output.

    Leaving its `with` block aborts the request, unless that has finished.
    """

    def __init__(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        vocabulary: Vocabulary,
        abort: Callable[[str], None],
        holdback: Holdback | None = None,
    ) -> None:
        self.request_id = request_id
        self.unfinished = params.n  # choices
        self.bell = asyncio.Event()  # rung when there is something to read
        self.metrics = RequestMetrics(time.monotonic())
        self.unenforced: tuple[str, ...] = ()  # keywords of its schemas that bind nothing; known once it is admitted
        self._holdback = holdback
        self._has_rung = False
        self._prompt = prompt
        self._params = params
        self._kind = params.output_kind
        self._vocabulary = vocabulary
        self._abort = abort
        self._cached_tokens = 0
        self.prompt_scores: PromptScores | None = None
        self._awaits_prompt_logprobs = params.prompt_logprobs is not None
        self._readable = False
        self._error: Exception | None = None
        self._judged = asyncio.Event()
        self._admitted = False

    @cached_property
    def choices(self) -> list[Choice]:
        """Made when the first token comes, so that a request which waits costs the same whatever its `n`."""
        params = self._params
        return [Choice(index, params, self._prompt.token_ids, self._vocabulary) for index in range(params.n)]

    @property
    def finish_reasons(self) -> list[str]:
        return [choice.finish_reason or "error" for choice in self.choices]

    @property
    def lengths(self) -> list[int]:
        return [choice.length for choice in self.choices]

    async def admitted(self) -> None:
        """Wait until a refusal is unlikely, which may be only at the first token. Raises if it is refused first."""
        await self._judged.wait()
        if self._error and not self._admitted:
            raise self._error

    async def get(self) -> RequestOutput:
        """Wait for the next output; the last has `finished` set. Raises the request's error if it failed."""
        while True:
            if self.prompt_scores:
                await self.prompt_scores.prepare()
            output = self.get_nowait()
            if output is not None:
                return output
            if not self.unfinished:
                raise RuntimeError(f"request {self.request_id!r} has already given its last output")
            self.bell.clear()
            await self.bell.wait()

    def get_nowait(self) -> RequestOutput | None:
        if self._error:
            raise self._error
        if not self._readable:
            return None
        self._readable = False
        everything = self._kind is not RequestOutputKind.DELTA
        return RequestOutput(
            self.request_id,
            self._prompt.text,
            self._prompt.token_ids,
            self.prompt_scores.positions() if self.prompt_scores else None,
            [choice.take() for choice in self.choices if everything or choice.has_news],
            not self.unfinished,
            self._cached_tokens,
            self.metrics,
        )

    async def __aiter__(self) -> AsyncIterator[RequestOutput]:
        while not (output := await self.get()).finished:
            yield output
        yield output

    def __enter__(self) -> "Mailbox":
        return self

    def __exit__(self, *_: object) -> None:
        if self.unfinished:
            self._abort(self.request_id)

    def admit(self) -> None:
        self._admitted = True
        self._judged.set()

    def put(self, update: Update) -> bool:
        """Take in what a step added. True if that ended a choice which the engine still runs."""
        choice = self.choices[update.choice]
        if choice.finish_reason:  # the engine has yet to see the abort
            return False
        if update.finish_reason == "error":
            cause = str(update.error)
            self.fail(InvalidRequestError(cause, update.param) if update.param else GenerationError(cause))
            return False
        if update.cached_tokens is not None and self.metrics.first_token_time is None:
            self._cached_tokens = update.cached_tokens
            self.metrics.note_first_token(update.queued_seconds or 0)
        if self._awaits_prompt_logprobs and update.choice == 0:
            self.prompt_scores = PromptScores(self._prompt.token_ids, update.prompt_logprobs or [], self._vocabulary)
            self._awaits_prompt_logprobs = False

        choice.add(update)
        if choice.finish_reason:
            self.unfinished -= 1
        streaming = self._kind is not RequestOutputKind.FINAL_ONLY and not self._awaits_prompt_logprobs
        if not self.unfinished or (streaming and choice.has_news):
            self._ring()
        return choice.finish_reason is not None and update.finish_reason is None

    def put_abort(self) -> None:
        for choice in self.choices:
            if not choice.finish_reason:
                choice.finish("abort")
        self.unfinished = 0
        self._ring()

    def fail(self, error: Exception) -> None:
        self._error = error
        self.unfinished = 0
        self._ring()

    def _ring(self) -> None:
        """The first output and the last are never held."""
        self._readable = True
        if not self.unfinished:
            self.metrics.finished_time = time.monotonic()
            self._judged.set()
        if self._holdback and self._has_rung and self.unfinished:
            self._holdback.deliver(self.bell.set)
        else:
            self._has_rung = True
            self.bell.set()


async def merge(mailboxes: Sequence[Mailbox]) -> AsyncIterator[tuple[int, RequestOutput]]:
    """The outputs of several requests as they come, each with the position of its mailbox."""
    bell = asyncio.Event()
    for mailbox in mailboxes:
        mailbox.bell = bell
    unread = len(mailboxes)
    while True:
        bell.clear()
        for position, mailbox in enumerate(mailboxes):
            if mailbox.prompt_scores:
                await mailbox.prompt_scores.prepare()
            output = mailbox.get_nowait()
            if output is not None:
                if output.finished:
                    unread -= 1
                yield position, output
        if not unread:
            return
        await bell.wait()
