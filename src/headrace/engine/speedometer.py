"""How fast the queue drains, by the clock and with all that happens between steps."""

import math

from headrace.backends.interface import BackendInfo
from headrace.engine.batch import Batch

_MEMORY_SECONDS = 2.0  # of steps; the weight of older ones fades
_SMOOTHING = 0.2


class Speedometer:
    """Steadier than the pacer, which sizes one step."""

    def __init__(self, info: BackendInfo) -> None:
        self.step_seconds = 0.0
        self._min_work = info.min_step_work
        self._work = 0.0
        self._seconds = 0.0
        self._prompt_share = 1.0  # of a step's work, when there are prompts enough to fill it

    @property
    def prompt_work_per_second(self) -> float:
        return self._prompt_share * self._work / self._seconds if self._seconds else math.inf

    def record(self, batch: Batch, seconds: float) -> None:
        self.step_seconds += _SMOOTHING * (seconds - self.step_seconds)
        if batch.work >= self._min_work / 2:  # a smaller step is bound by reading the weights, whatever its work
            kept = math.exp(-seconds / _MEMORY_SECONDS)
            self._work = self._work * kept + batch.work
            self._seconds = self._seconds * kept + seconds
        if batch.is_full and batch.prompts:
            share = sum(batch.prompts.values()) / batch.work
            self._prompt_share += _SMOOTHING * (share - self._prompt_share)
