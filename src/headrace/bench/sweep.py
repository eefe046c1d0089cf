"""Runs the same jobs at each load against each server, and keeps what the findings need."""

import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from statistics import mean

from headrace.bench.clients.client import Target
from headrace.bench.clients.connect import POOLING_BACKENDS, connect
from headrace.bench.data.tokens import CHARACTERS_PER_TOKEN, CountTokens, estimate_tokens
from headrace.bench.figures import Figures, summarize
from headrace.bench.job import BenchError, Job, Outcome
from headrace.bench.scrape import OperatorKeyError, scrape
from headrace.bench.traffic import Load, attempt, run_load
from headrace.findings.evidence import Counters, Evidence, Point, Probe
from headrace.findings.prefixes import PrefixSample, PrefixSurvey
from headrace.metrics.snapshot import Snapshot

_PROBES = 5
_SURVEYED_PROMPTS = 100
_SHORTEST_RUN_CHARACTERS = 64 * CHARACTERS_PER_TOKEN


@dataclass(frozen=True)
class Level:
    load: Load
    outcomes: list[Outcome]
    figures: Figures
    counters: Counters | None  # the server's own, over this level


@dataclass
class Series:
    """All that has been measured on one server."""

    target: Target
    levels: list[Level] = field(default_factory=list)
    probe: Probe | None = None
    unseen: str = ""  # why the server's own counters are missing, if a key would show them

    @property
    def served(self) -> list[Level]:
        """The levels in which any request succeeded, lightest first."""
        served = [level for level in self.levels if level.figures["completed"]]
        return sorted(served, key=lambda level: level.load.max_concurrency or math.inf)


@dataclass(frozen=True)
class Sweep:
    jobs: Sequence[Job]
    seed: int = 0
    warmups: int = 0
    keep_cache: bool = False
    percentiles: Sequence[float] = (99,)
    goodput_ms: Mapping[str, float] = field(default_factory=dict)
    count_tokens: CountTokens = estimate_tokens

    async def measure(self, series: Series, load: Load, on_done: Callable[[Outcome], object]) -> Level:
        target = series.target
        jobs = self.jobs if self.keep_cache else _unseen(self.jobs)
        async with connect(target) as client:
            if self.warmups:
                await run_load(client, [jobs[0]] * self.warmups, Load(load.max_concurrency), self.seed)
            before = await _snapshot(series)
            outcomes = await run_load(client, jobs, load, self.seed, on_done)
            after = before and await _snapshot(series)
        for job, outcome in zip(jobs, outcomes, strict=True):
            self._estimate_missing_counts(job, outcome)
        figures = _settings(target, load, len(jobs)) | summarize(outcomes, self.percentiles, self.goodput_ms)
        return Level(load, outcomes, figures, after.counters_of(target.model, before) if before and after else None)

    async def probe(self, target: Target) -> Probe | None:
        """Times a few prompts one at a time, with one token of answer."""
        jobs = _unseen([replace(job, max_tokens=1) for job in self.jobs[:_PROBES]])
        async with connect(target) as client:
            outcomes = [await attempt(client, job) for job in jobs]
        cold, *warm = outcomes
        if not warm or any(outcome.error for outcome in outcomes):
            return None
        return Probe(cold.ttft, mean(outcome.ttft for outcome in warm))

    def evidence(self, series: Series) -> Evidence:
        """The server's counters and the prompts are taken from the heaviest level that it served."""
        heaviest = series.served[-1]
        points = {point.clients: point for point in map(_point, series.served)}
        return Evidence(
            heaviest.counters,
            prefixes=[] if series.target.backend in POOLING_BACKENDS else self._survey(heaviest),  # encoders cache none
            prefix_unit="character",
            sweep=list(points.values()),
            probe=series.probe,
            started_cold=not (self.keep_cache or self.warmups),
        )

    def _survey(self, level: Level) -> list[PrefixSample]:
        """Of the prompts as the user wrote them. Reuse is from each reply, or else from the server's counters."""
        survey = PrefixSurvey(_SHORTEST_RUN_CHARACTERS)
        samples = []
        counters = level.counters
        overall = None
        if counters and counters.cached_tokens is not None and counters.prompt_tokens:
            overall = counters.cached_tokens / counters.prompt_tokens
        for job, outcome in zip(self.jobs[:_SURVEYED_PROMPTS], level.outcomes, strict=False):
            if not outcome.error:
                cached = overall if outcome.cached_tokens is None else outcome.cached_tokens / outcome.prompt_tokens
                length = len(job.text)
                samples.append(survey.sample(job.text, length, None if cached is None else int(cached * length)))
        return samples

    def _estimate_missing_counts(self, job: Job, outcome: Outcome) -> None:
        if outcome.error:
            return
        if not outcome.prompt_tokens:
            outcome.estimated = True
            outcome.prompt_tokens = sum(map(self.count_tokens, job.inputs))
        if not (outcome.output_tokens or outcome.results):
            outcome.estimated = True
            outcome.output_tokens = max(self.count_tokens("".join(outcome.pieces)), len(outcome.pieces))


def _unseen(jobs: Sequence[Job]) -> list[Job]:
    """One new number before them all: they share what they shared, and nothing with what any server has cached."""
    tag = f"{100_000 + secrets.randbelow(900_000)}. "
    return [job.opening_with(tag) for job in jobs]


async def _snapshot(series: Series) -> Snapshot | None:
    target = series.target
    if target.backend == "triton-grpc":
        return None
    try:
        return await scrape(target.url, target.headers, target.insecure)
    except OperatorKeyError as error:
        series.unseen = str(error)
        return None
    except BenchError:
        return None


def _settings(target: Target, load: Load, prompts: int) -> Figures:
    return {
        "date": datetime.now().strftime("%Y%m%d-%H%M%S"),
        "backend": target.backend,
        "label": target.label,
        "model_id": target.model,
        "num_prompts": prompts,
        "request_rate": load.request_rate if load.request_rate < math.inf else "inf",
        "burstiness": load.burstiness if load.burstiness < math.inf else "inf",
        "max_concurrency": load.max_concurrency,
    }


def _point(level: Level) -> Point:
    figures = level.figures
    return Point(
        clients=figures["max_concurrent_requests"],
        requests_per_second=figures["request_throughput"],
        first_token_seconds=figures["median_ttft_ms"] / 1000,
        latency_seconds=figures["median_e2el_ms"] / 1000,
    )
