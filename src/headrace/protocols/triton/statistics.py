"""A model's counts and times, as Triton's statistics extension gives them."""

import time
from collections import defaultdict
from typing import Any

from headrace.outputs import RequestMetrics
from headrace.registry import Model
from headrace.tenants import current_tenant

_PHASES = ("success", "fail", "queue", "compute_input", "compute_infer", "compute_output", "cache_hit", "cache_miss")
_EVERYBODY = None


class Statistics:
    def __init__(self) -> None:
        self._phases = {phase: {"count": 0, "ns": 0} for phase in _PHASES}
        self._last_inference_ms = 0

    def add_success(self, seconds: float, metrics: RequestMetrics) -> None:
        assert metrics.finished_time is not None
        scheduled = metrics.first_scheduled_time or metrics.finished_time
        self._add("success", seconds)
        self._add("queue", scheduled - metrics.arrival_time)
        self._add("compute_infer", metrics.finished_time - scheduled)
        self._last_inference_ms = time.time_ns() // 10**6

    def add_failure(self, seconds: float) -> None:
        self._add("fail", seconds)

    def json(self) -> dict[str, Any]:
        return {
            "last_inference": self._last_inference_ms,
            "inference_count": self._phases["success"]["count"],
            "execution_count": self._phases["success"]["count"],
            "inference_stats": self._phases,
            "response_stats": {},
            "batch_stats": [],
            "memory_usage": [],
        }

    def _add(self, phase: str, seconds: float) -> None:
        self._phases[phase]["count"] += 1
        self._phases[phase]["ns"] += int(seconds * 1e9)


def statistics_of(model: Model, name: str) -> Statistics:
    """What the present tenant may see: its own requests, or if it is the operator, everybody's."""
    tenant = current_tenant.get()
    return model.view(_all_statistics)[name, _EVERYBODY if tenant.is_operator else tenant.name]


def statistics_to_update(model: Model, name: str) -> set[Statistics]:
    return {model.view(_all_statistics)[name, _EVERYBODY], statistics_of(model, name)}


def _all_statistics(model: Model) -> dict[tuple[str, str | None], Statistics]:
    """By the model's name and the tenant's."""
    return defaultdict(Statistics)
