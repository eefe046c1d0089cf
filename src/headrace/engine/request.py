"""A request inside the engine."""

import time
from dataclasses import dataclass, field

from headrace.engine.messages import Add


@dataclass(slots=True, eq=False)
class Request:
    """What the choices of a request have in common."""

    spec: Add
    seed: int
    max_length: int  # prompt and output together
    vocabulary_size: float  # a grammar can force a token that the model has no row for
    arrived: float = field(default_factory=time.monotonic)
    cached_tokens: int | None = None
    queued_seconds: float | None = None

    def start(self, cached_tokens: int) -> None:
        """Only the first choice to start counts, and only its first time."""
        if self.cached_tokens is None:
            self.cached_tokens, self.queued_seconds = cached_tokens, time.monotonic() - self.arrived
