"""A request inside the engine."""

import time
from dataclasses import dataclass, field

from headrace.engine.grammars.matcher import Matcher
from headrace.engine.messages import Add
from headrace.engine.prefix_cache import Match


def reusable_tokens(spec: Add) -> int:
    """How many of a prompt's tokens may come from the cache, which keeps no logits."""
    return len(spec.prompt) - 1 if spec.params.prompt_logprobs is None else 0


@dataclass(slots=True, eq=False)
class Request:
    """What the choices of a request have in common."""

    spec: Add
    order: tuple[int, int]  # (priority, arrival): within a tenant, lower runs sooner and gives way later
    seed: int
    max_length: int  # prompt and output together
    vocabulary_size: float  # a grammar can force a token that the model has no row for
    unmade: list[int]  # the choices that have no sequence yet, and so cost no memory
    match: Match  # the look-up of its prompt on arrival
    grammar: Matcher | None = None  # at its start; each choice follows a copy
    arrived: float = field(default_factory=time.monotonic)
    cached_tokens: int | None = None
    queued_seconds: float | None = None

    @property
    def number(self) -> int:
        return self.spec.request

    @property
    def tenant(self) -> str:
        return self.spec.scope.tenant

    @property
    def has_started(self) -> bool:
        return self.cached_tokens is not None

    def start(self, cached_tokens: int) -> None:
        """Only the first choice to start counts, and only its first time."""
        if not self.has_started:
            self.cached_tokens = min(cached_tokens, len(self.spec.prompt))  # a grammar's forced tokens are cached too
            self.queued_seconds = time.monotonic() - self.arrived
