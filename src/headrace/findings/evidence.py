"""What is known about a server under load. Whatever could not be measured is None or empty."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from headrace.findings.prefixes import PrefixSample


class Point(NamedTuple):
    """One level of a sweep."""

    clients: int
    requests_per_second: float
    first_token_seconds: float  # medians
    latency_seconds: float


class Probe(NamedTuple):
    """The seconds that a prompt took alone: with a start that the server had never seen, and after others like it."""

    cold: float
    warm: float


@dataclass(frozen=True)
class Counters:
    """A server's own account of some stretch of time."""

    requests: float
    prompt_tokens: float
    generation_tokens: float
    latency_seconds: float  # summed over the requests
    queue_seconds: float
    preemptions: float
    cached_tokens: float | None = None
    step_seconds: dict[str, float] = field(default_factory=dict)  # by part: prompt, generation, scheduling, delivery
    shortage_seconds: dict[str, float] = field(default_factory=dict)  # by cause: max_num_seqs, kv_cache, compute
    prefix_caching: bool | None = None
    kv_capacity_tokens: int | None = None
    max_num_seqs: int | None = None


@dataclass(frozen=True)
class Evidence:
    counters: Counters | None = None
    prefixes: list[PrefixSample] = field(default_factory=list)
    prefix_unit: Literal["token", "character"] = "token"
    sweep: list[Point] = field(default_factory=list)  # ascending
    probe: Probe | None = None

    @property
    def prompt_share(self) -> float | None:
        """How much of a busy server's time goes to prompts."""
        if self.counters and (steps := self.counters.step_seconds).get("prompt"):
            return steps["prompt"] / (steps["prompt"] + steps["generation"])
        if self.probe and self.sweep:  # batching makes generation cheaper, but hardly prompts
            return min(1.0, self.probe.warm * max(point.requests_per_second for point in self.sweep))
        return None


@dataclass(frozen=True)
class Finding:
    """A problem has a cure, a fact describes a server that works as it should, and a doubt says what is not known."""

    kind: Literal["problem", "fact", "doubt"]
    topic: str
    headline: str
    detail: str
    advice: str = ""
