"""What is known about a server under load. Whatever could not be measured is None or empty."""

from dataclasses import dataclass, field
from statistics import median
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


class SlowerKernels(NamedTuple):
    """Two instruction sets."""

    used: str
    best: str  # that the CPU has


@dataclass(frozen=True)
class Drafts:
    """Of the light steps: those with no prompt and few streams, which are the ones that get drafts."""

    has_draft_model: bool
    drafted_tokens: float
    accepted_tokens: float
    light_steps: float
    light_streams: float  # summed over the steps
    light_seconds: float  # in the model
    guess_seconds: float

    @property
    def gain(self) -> float:
        """The tokens that a stream gets from a step."""
        return 1 + self.accepted_tokens / (self.light_streams or 1)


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
    shortage_seconds: dict[str, float] = field(default_factory=dict)  # by what was short
    prefix_caching: bool | None = None
    kv_capacity_tokens: int | None = None
    max_num_seqs: int | None = None
    recomputed_tokens: float = 0  # whose pages were cached, but not their state or window
    lost_snapshots: float = 0
    drafts: Drafts | None = None
    wait_seconds: dict[str, float] = field(default_factory=dict)  # for a model or an adapter to be in memory
    unloads: dict[str, float] = field(default_factory=dict)  # of models, by cause: room, idle, asked
    adapter_loads: float = 0
    turn_seconds: float = 0  # that steps waited for the cores
    slower_kernels: SlowerKernels | None = None


@dataclass(frozen=True)
class TenantCounters:
    requests: float  # that ran
    computed_tokens: float = 0
    aborts: float = 0
    refusals: dict[str, float] = field(default_factory=dict)  # by limit


@dataclass(frozen=True)
class Losses:
    """The requests that got no whole answer."""

    tenants: dict[str, TenantCounters] = field(default_factory=dict)  # "" is all, where a server names none
    errors: float = 0
    engine_restarts: float = 0

    @property
    def aborts(self) -> float:
        return sum(tenant.aborts for tenant in self.tenants.values())

    def refusals(self, limit: str) -> float:
        return sum(tenant.refusals.get(limit, 0) for tenant in self.tenants.values())


@dataclass(frozen=True)
class Evidence:
    counters: Counters | None = None
    prefixes: list[PrefixSample] = field(default_factory=list)
    prefix_unit: Literal["token", "character"] = "token"
    sweep: list[Point] = field(default_factory=list)  # ascending
    probe: Probe | None = None
    started_cold: bool = False  # the benchmark saw to it that the server had none of the prompts cached
    losses: Losses = field(default_factory=Losses)
    models: dict[str, "Evidence"] = field(default_factory=dict)  # by name, if there are several; the rest is their sum

    @property
    def each_model(self) -> dict[str, "Evidence"]:
        """A server's only model needs no name."""
        return self.models or {"": self}

    @property
    def requests(self) -> float:
        return self.counters.requests if self.counters else 0

    @property
    def cached_share(self) -> float:
        """Of the prompts, or 0 if that is not known."""
        if self.counters and self.counters.cached_tokens is not None and self.counters.prompt_tokens:
            return self.counters.cached_tokens / self.counters.prompt_tokens
        length = sum(sample.length for sample in self.prefixes)
        return sum(sample.reused or 0 for sample in self.prefixes) / (length or 1)

    @property
    def cold_start_share(self) -> float:
        """How much of the computed prompts was their shared prefix, which a warm server would have had."""
        if not (self.started_cold and self.prefixes and 0 < self.cached_share < 1):
            return 0.0
        prefix_share = median(sample.shared / sample.length for sample in self.prefixes)
        requests = self.counters.requests if self.counters else len(self.prefixes)
        return min(1.0, prefix_share / (requests * (1 - self.cached_share)))

    @property
    def prompt_share(self) -> float | None:
        """How much of a busy server's time goes to prompts."""
        steps = self.counters.step_seconds if self.counters else {}
        if steps.get("prompt"):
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


def about(model: str, text: str) -> str:
    """Names the model, if it has a name. That is quoted, since it comes from the server."""
    return f"{model!r}: {text}" if model else text
