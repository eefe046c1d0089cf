"""From outcomes to figures, under the keys of vLLM's benchmark."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from headrace.bench.job import Outcome

LATENCIES = ("ttft", "tpot", "itl", "e2el")

_STATISTICS: dict[str, Callable[[Any], Any]] = {"mean": np.mean, "median": np.median, "std": np.std}

Figures = dict[str, Any]


def summarize(outcomes: Sequence[Outcome], percentiles: Sequence[float], goodput_ms: Mapping[str, float]) -> Figures:
    """Failures count towards the duration and the concurrency, and towards nothing else."""
    done = [outcome for outcome in outcomes if not outcome.error]
    start = min(outcome.sent for outcome in outcomes)
    duration = max(outcome.ended for outcome in outcomes) - start
    tokens_in = sum(outcome.prompt_tokens for outcome in done)
    tokens_out = sum(outcome.output_tokens for outcome in done)
    cached = [outcome.cached_tokens for outcome in done if outcome.cached_tokens is not None]
    figures: Figures = {
        "duration": duration,
        "completed": len(done),
        "failed": len(outcomes) - len(done),
        "failures": dict(Counter(outcome.error for outcome in outcomes if outcome.error).most_common()),
        "total_input_tokens": tokens_in,
        "total_cached_tokens": sum(cached) if cached else None,
        "total_output_tokens": tokens_out,
        "estimated_requests": sum(outcome.estimated for outcome in done),
        "request_throughput": len(done) / duration,
        "request_goodput": sum(_is_good(each, goodput_ms) for each in done) / duration if goodput_ms else None,
        "output_throughput": tokens_out / duration,
        "total_token_throughput": (tokens_in + tokens_out) / duration,
        "max_output_tokens_per_s": _peak_tokens(done, start),
        "max_concurrent_requests": _peak_concurrency(outcomes),
        "tokens_per_chunk": tokens_out / (sum(len(outcome.arrivals) or 1 for outcome in done) or 1),
    }
    for name, seconds in _latencies(done).items():
        milliseconds = 1000 * np.array(seconds)
        for statistic, compute in _STATISTICS.items():
            figures[f"{statistic}_{name}_ms"] = float(compute(milliseconds)) if seconds else None
        for rank in percentiles:
            figures[f"p{rank:g}_{name}_ms"] = float(np.percentile(milliseconds, rank)) if seconds else None
    return figures


def details(outcomes: Sequence[Outcome]) -> Figures:
    return {
        "input_lens": [0 if outcome.error else outcome.prompt_tokens for outcome in outcomes],
        "output_lens": [0 if outcome.error else outcome.output_tokens for outcome in outcomes],
        "ttfts": [0.0 if outcome.error else outcome.ttft for outcome in outcomes],
        "itls": [_gaps(outcome) for outcome in outcomes],
        "generated_texts": ["".join(map(str, outcome.pieces)) for outcome in outcomes],
        "errors": [outcome.error for outcome in outcomes],
    }


def _latencies(done: Sequence[Outcome]) -> dict[str, list[float]]:
    return {
        "ttft": [outcome.ttft for outcome in done],
        "tpot": [outcome.tpot for outcome in done if outcome.tpot is not None],
        "itl": [gap for outcome in done for gap in _gaps(outcome)],
        "e2el": [outcome.e2el for outcome in done],
    }


def _gaps(outcome: Outcome) -> list[float]:
    return [later - earlier for earlier, later in pairwise(outcome.arrivals)]


def _is_good(outcome: Outcome, limits_ms: Mapping[str, float]) -> bool:
    return all(1000 * (getattr(outcome, name) or 0) <= limit for name, limit in limits_ms.items())


def _peak_tokens(done: Sequence[Outcome], start: float) -> float:
    """The most tokens in one whole second of the run, taking a reply's tokens as spread evenly over its chunks."""
    seconds: dict[int, float] = {}
    for outcome in done:
        arrivals = outcome.arrivals or [outcome.ended]
        for arrival in arrivals:
            second = int(arrival - start)
            seconds[second] = seconds.get(second, 0) + outcome.output_tokens / len(arrivals)
    return max(seconds.values(), default=0.0)


def _peak_concurrency(outcomes: Sequence[Outcome]) -> int:
    changes = sorted([(outcome.sent, 1) for outcome in outcomes] + [(outcome.ended, -1) for outcome in outcomes])
    return max(accumulate(change for _, change in changes))
