"""One choice of one request: its tokens, what to draw next, and when it ends."""

import time
from dataclasses import dataclass, field
from hashlib import blake2b

from headrace.backends.interface import NO_TOKEN, Chunk, Draw, Drawn, TokenLogprobs
from headrace.engine.messages import Add, FinishReason, Update
from headrace.engine.prefix_cache import Match, PageTable


@dataclass(slots=True, eq=False)
class Request:
    """What the choices of a request have in common."""

    spec: Add
    seed: int
    max_length: int  # prompt and output together
    arrived: float = field(default_factory=time.monotonic)
    cached_tokens: int | None = None
    queued_seconds: float | None = None

    def start(self, cached_tokens: int) -> None:
        """Only the first choice to start counts, and only its first time."""
        if self.cached_tokens is None:
            self.cached_tokens, self.queued_seconds = cached_tokens, time.monotonic() - self.arrived


class Sequence:
    def __init__(self, request: Request, choice: int, arrival: int) -> None:
        spec = request.spec
        self.request = request
        self.choice = choice
        self.order = (spec.priority, arrival)  # lower runs sooner, and is preempted later
        self.tokens = list(spec.prompt)
        self.table = PageTable(spec.cache_salt)
        self.match = Match()  # the latest look-up, while it waits

        self._params = spec.params
        self._prompt_length = len(spec.prompt)
        self._stop_ids = frozenset(spec.stop_ids)
        self._seed = int.from_bytes(blake2b(b"%d %d" % (request.seed, choice), digest_size=8).digest(), "little")
        scores_prompt = choice == 0 and spec.params.prompt_logprobs is not None
        self._prompt_logprobs: list[TokenLogprobs] | None = [] if scores_prompt else None

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.table.computed

    @property
    def reusable(self) -> int:
        """How many leading tokens may come from the cache: those whose logits nobody is waiting for."""
        return len(self.tokens) - 1 if self._prompt_logprobs is None else len(self._prompt_logprobs)

    def next_chunk(self, count: int) -> Chunk:
        start = self.table.computed
        end = start + count
        draws = [self._draw(position) for position in range(self.reusable + 1, end + 1)]
        return Chunk(self.tokens[start:end], start, self.table.pages, draws)

    def accept(self, drawn: list[Drawn]) -> Update | None:
        """Take in the answers to a chunk's draws. There is nothing to report until a new token is among them."""
        update = Update(self.request.spec.request, self.choice, [])
        for token, logprobs in drawn:
            if token == NO_TOKEN:
                update.finish_reason = "error"
                update.error = "the model's logits are not finite, or the request forbids every token"
                return update
            if self.reusable < len(self.tokens) - 1:
                assert self._prompt_logprobs is not None and logprobs is not None
                self._prompt_logprobs.append(logprobs)
                continue
            if len(self.tokens) == self._prompt_length:
                update.cached_tokens, update.queued_seconds = self.request.cached_tokens, self.request.queued_seconds
                update.prompt_logprobs, self._prompt_logprobs = self._prompt_logprobs, None
            self.tokens.append(token)
            update.tokens.append(token)
            update.logprobs = None if logprobs is None else [logprobs]
            update.finish_reason = self._finish_reason()
        return update if update.tokens else None

    def _draw(self, position: int) -> Draw:
        params = self._params
        draw = Draw(params, self._seed, self.tokens, position, self._prompt_length, params.logprobs)
        if position < self._prompt_length:
            draw.given, draw.logprobs = self.tokens[position], params.prompt_logprobs
        elif position - self._prompt_length < params.min_tokens:
            draw.banned = self.request.spec.stop_ids
        return draw

    def _finish_reason(self) -> FinishReason | None:
        if self.tokens[-1] in self._stop_ids:
            return "stop"
        return "length" if len(self.tokens) >= self.request.max_length else None
