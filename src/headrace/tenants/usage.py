"""What tenants have used, in the figures that their clients are told."""

from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(slots=True)
class Usage:
    requests: int = 0  # that have had a token; a batch or a decision is one
    input_tokens: int = 0  # the cached ones included
    cached_tokens: int = 0
    output_tokens: int = 0
    aborts: int = 0  # requests whose clients left before the end
    refusals: Counter[str] = field(default_factory=Counter)  # by the quota or the setting that refused them


class Bill:
    """What one request of a client has used so far. Whatever is added to it goes to its tenant's total too."""

    __slots__ = ("_total", "cached_tokens", "counts_output", "input_tokens", "output_tokens", "refusal", "was_aborted")

    def __init__(self, total: Usage | None = None) -> None:
        self.input_tokens = 0
        self.cached_tokens = 0
        self.output_tokens = 0
        self.refusal: str | None = None
        self.was_aborted = False
        self.counts_output = True  # false where only a prompt is scored, and the client gets no token
        self._total = total or Usage()

    def add_input(self, tokens: int, cached: int) -> None:
        if tokens and not self.input_tokens:
            self._total.requests += 1
        self.input_tokens += tokens
        self.cached_tokens += cached
        self._total.input_tokens += tokens
        self._total.cached_tokens += cached

    def add_output(self, tokens: int) -> None:
        if self.counts_output:
            self.output_tokens += tokens
            self._total.output_tokens += tokens

    def refuse(self, cause: str) -> None:
        if self.refusal is None:
            self.refusal = cause
            self._total.refusals[cause] += 1

    def abort(self) -> None:
        """The rest of a batch that was refused is aborted too, and that does not count."""
        if self.refusal is None and not self.was_aborted:
            self.was_aborted = True
            self._total.aborts += 1

    def catch_up(self, other: "Bill") -> None:
        """Take over the figures of the same request's bill in another process."""
        self.add_input(other.input_tokens - self.input_tokens, other.cached_tokens - self.cached_tokens)
        self.add_output(other.output_tokens - self.output_tokens)
        if other.refusal:
            self.refuse(other.refusal)


# Outside a server nobody reads it, so all requests may share one.
current_bill: ContextVar[Bill] = ContextVar("current_bill", default=Bill())  # noqa: B039
