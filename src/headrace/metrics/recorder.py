"""Counts what the dispatcher sees, once a step and twice a request. Nothing here runs for each token."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Literal, NamedTuple, get_args

from msgspec.structs import astuple

from headrace.config import EngineConfig
from headrace.engine.messages import Add, DraftCounts, Pool, Ready, Stats
from headrace.metrics.histogram import Histogram, one_two_five
from headrace.metrics.prefix_samples import PrefixSampler
from headrace.outputs import RequestMetrics

UnloadCause = Literal["room", "idle", "asked"]

SHORTAGES = ("max_num_seqs", "max_running", "kv_cache", "compute")
WAITS = ("model", "adapter")
_KV_MARGIN = 0.05  # a cache with less than this share to spare counts as full


@dataclass(slots=True)
class Totals:
    """Over all of a model's engines, each of which counts from 0."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0
    finished: Counter[str] = field(default_factory=Counter)  # choices, by reason
    refused: Counter[str] = field(default_factory=Counter)  # requests, by the setting that refused them
    engine_restarts: int = 0
    preemptions: int = 0
    rejected_steps: int = 0
    recomputed_tokens: int = 0
    lost_snapshots: int = 0
    drafts: DraftCounts = field(default_factory=DraftCounts)
    adapter_loads: int = 0
    unloads: dict[str, int] = field(default_factory=lambda: dict.fromkeys(get_args(UnloadCause), 0))

    # The back end's time, divided by the rows of each step, and the front's time to hand the steps out.
    prompt_seconds: float = 0.0
    generation_seconds: float = 0.0
    delivery_seconds: float = 0.0
    scheduling_seconds: float = 0.0
    turn_seconds: float = 0.0  # between steps, while other engines had the cores

    # The time of the steps that left requests waiting, by what was short.
    shortage_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(SHORTAGES, 0.0))

    # Summed over the requests: the time before the engine heard of them, by what was not in memory.
    wait_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(WAITS, 0.0))

    def add_engine_counts(self, before: Stats, after: Stats) -> None:
        self.preemptions += after.preemptions - before.preemptions
        self.rejected_steps += after.rejected_steps - before.rejected_steps
        self.recomputed_tokens += after.recomputed_tokens - before.recomputed_tokens
        self.lost_snapshots += after.lost_snapshots - before.lost_snapshots
        self.scheduling_seconds += after.engine_seconds - before.engine_seconds
        self.turn_seconds += after.turn_seconds - before.turn_seconds
        if after.drafts != before.drafts:
            counts = map(_carried, astuple(self.drafts), astuple(before.drafts), astuple(after.drafts))
            self.drafts = DraftCounts(*counts)


def _carried(total: Any, before: Any, after: Any) -> Any:
    """Of a count, or of a list of them."""
    if isinstance(total, list):
        return [_carried(*counts) for counts in zip_longest(total, before, after, fillvalue=0)]
    return total + after - before


class Waits(NamedTuple):
    """The seconds from a request's arrival."""

    in_queue: float
    for_first_token: float


class Recorder:
    def __init__(self, config: EngineConfig, info: Ready) -> None:
        self.config = config
        self.info = info
        self.stats = Stats()
        self.totals = Totals()
        self.prefixes: defaultdict[str, PrefixSampler] = defaultdict(PrefixSampler)  # by tenant
        self.after_step: Callable[[float], None] | None = None  # is given the time
        self.count_held: Callable[[], int] = lambda: 0  # the requests that wait in the front for an adapter's place
        self._last_step = 0.0
        self._last_uncached = 0

        lengths = one_two_five(info.max_model_len)
        self.histograms = {
            "time_to_first_token_seconds": Histogram("From a request's arrival to its first token."),
            "inter_token_latency_seconds": Histogram("From one token of a stream to the next."),
            "request_time_per_output_token_seconds": Histogram("A request's mean time a token, after its first."),
            "e2e_request_latency_seconds": Histogram("From a request's arrival to its end."),
            "request_queue_time_seconds": Histogram("From a request's arrival until the engine began on it."),
            "request_prefill_time_seconds": Histogram("From when the engine began on a request to its first token."),
            "request_decode_time_seconds": Histogram("From a request's first token to its end."),
            "request_inference_time_seconds": Histogram("From when the engine began on a request to its end."),
            "request_prompt_tokens": Histogram("Tokens in a request's prompt.", lengths),
            "request_generation_tokens": Histogram("Tokens in all choices of a request.", lengths),
            "request_max_num_generation_tokens": Histogram("Tokens in a request's longest choice.", lengths),
            "request_params_n": Histogram("Choices in a request.", one_two_five(20)),
            "iteration_tokens_total": Histogram("Tokens computed in a step.", [2**power for power in range(15)]),
        }

    def carry_on(self, earlier: "Recorder") -> None:
        """Count on from a model's earlier engine. That may still be finishing its requests, which count too."""
        self.totals = earlier.totals
        self.prefixes = earlier.prefixes
        for name, histogram in earlier.histograms.items():
            if histogram.bounds == self.histograms[name].bounds:
                self.histograms[name] = histogram

    @property
    def waiting(self) -> int:
        return self.stats.waiting + self.count_held()

    @property
    def kv_usage(self) -> float:
        return self.stats.used_pages / (self.stats.total_pages or 1)

    def first_token(self, request: Add | Pool, cached_tokens: int, times: RequestMetrics) -> Waits:
        assert times.first_scheduled_time is not None and times.first_token_time is not None
        waits = Waits(times.first_scheduled_time - times.arrival_time, times.first_token_time - times.arrival_time)
        self.totals.prompt_tokens += request.prompt_tokens
        self.totals.cached_tokens += cached_tokens
        self._last_uncached = request.prompt_tokens - cached_tokens
        self._observe(
            time_to_first_token_seconds=waits.for_first_token,
            request_queue_time_seconds=waits.in_queue,
            request_prefill_time_seconds=times.first_token_time - times.first_scheduled_time,
            request_prompt_tokens=request.prompt_tokens,
        )
        if isinstance(request, Add):
            self.prefixes[request.scope.tenant].offer(request, cached_tokens, times.first_token_time)
        return waits

    def finish(self, reasons: Sequence[str], lengths: Sequence[int], times: RequestMetrics) -> None:
        """There is a reason and a length for each choice. A request that gave no token has no times to count."""
        self.totals.finished.update(reasons)
        if times.first_scheduled_time is None or times.first_token_time is None or times.finished_time is None:
            return
        decoding = times.finished_time - times.first_token_time
        longest = max(lengths)
        self._observe(
            e2e_request_latency_seconds=times.finished_time - times.arrival_time,
            request_inference_time_seconds=times.finished_time - times.first_scheduled_time,
            request_decode_time_seconds=decoding,
            request_generation_tokens=sum(lengths),
            request_max_num_generation_tokens=longest,
            request_params_n=len(lengths),
        )
        if longest > 1:
            self._observe(request_time_per_output_token_seconds=decoding / (longest - 1))

    def step(self, stats: Stats, tokens: int, streams: int, arrived: float) -> None:
        """A step, read at `arrived`, has been handed out. `streams` of its choices had had a token before."""
        before = self.stats
        self.stats = stats
        totals = self.totals
        totals.add_engine_counts(before, stats)
        totals.generation_tokens += tokens
        rows = stats.computed_tokens - before.computed_tokens
        if rows:
            seconds = stats.backend_seconds - before.backend_seconds
            stream_rows = streams + stats.drafts.verified - before.drafts.verified
            totals.generation_seconds += seconds * stream_rows / rows
            totals.prompt_seconds += seconds * (rows - stream_rows) / rows
            self.histograms["iteration_tokens_total"].observe(rows)
            self.histograms["inter_token_latency_seconds"].observe(arrived - self._last_step, streams)
            if stats.waiting:
                totals.shortage_seconds[self._shortage(before)] += seconds
        self._last_step = arrived
        now = time.monotonic()
        totals.delivery_seconds += now - arrived
        if self.after_step:
            self.after_step(now)

    def _shortage(self, before: Stats) -> str:
        """What keeps requests waiting. Some may have left in this step, so the state before it counts too."""
        if max(before.running, self.stats.running) >= self.config.max_num_seqs:
            return "max_num_seqs"
        if self.stats.capped_turns > before.capped_turns:
            return "max_running"
        if not self.stats.total_pages:  # an encoder has no cache
            return "compute"
        free_share = 1 - max(before.used_pages, self.stats.used_pages) / self.stats.total_pages
        prompt_share = self._last_uncached / self.info.kv_capacity_tokens  # the latest stands for those that wait
        return "kv_cache" if free_share < prompt_share + _KV_MARGIN else "compute"

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self.histograms[name].observe(value)
