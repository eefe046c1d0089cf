"""When a prompt would get its first token: the scheduler's next steps, played out in numbers at the measured speed."""

import copy
import math
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import NamedTuple

from headrace.backends.interface import BackendInfo
from headrace.engine.pacer import Pacer

_MEMORY_SECONDS = 2.0  # of steps; the weight of older ones fades
_SMOOTHING = 0.2


class Speedometer:
    """Speed by the clock, with all that happens between steps. Steadier than the pacer's, which sizes one step."""

    def __init__(self, info: BackendInfo) -> None:
        self._min_work = info.min_step_work
        self._work = self._seconds = 0.0
        self._least_seconds = 0.0  # a small step is bound by reading the weights, whatever its work

    def record(self, work: float, seconds: float) -> None:
        if work < self._min_work / 2:
            self._least_seconds += (seconds - self._least_seconds) * (_SMOOTHING if self._least_seconds else 1)
        else:
            kept = math.exp(-seconds / _MEMORY_SECONDS)
            self._work, self._seconds = self._work * kept + work, self._seconds * kept + seconds

    def seconds(self, work: float) -> float:
        return max(self._least_seconds, work * self._seconds / self._work if self._work else 0.0)


class Job(NamedTuple):
    """A sequence, as far as it takes time and room."""

    length: int
    uncomputed: int
    outputs: int  # tokens that it is expected to draw yet
    held: int = 0  # tokens' worth of the KV cache that it has to itself
    needed: int = 0  # and that it must find before it can start


class _Stream(NamedTuple):
    last_step: int
    work: float
    held: int  # by then


@dataclass
class Forecast:
    """Prompts take their turns in the order in which they are placed."""

    info: BackendInfo
    pacer: Pacer
    speed: Speedometer
    max_sequences: int
    free_tokens: int  # of the KV cache
    now: float  # when the step that is being filled begins

    _step: int = 0
    _streams: list[_Stream] = field(default_factory=list)  # a heap
    _streaming_work: float = 0.0
    _starting: list[Job] = field(default_factory=list)  # their prompts end in this step
    _prompt_work: float = 0.0
    _prompt_tokens: int = 0

    def copy(self) -> "Forecast":
        other = copy.copy(self)
        other._streams, other._starting = self._streams.copy(), self._starting.copy()
        return other

    def add_stream(self, job: Job, drawn: int = 0) -> None:
        work = self.pacer.token_work(job.length) + self.info.draw_cost
        left = job.outputs - drawn
        heappush(self._streams, _Stream(self._step + left - 1, work, job.held + job.needed + left))
        self._streaming_work += work

    def place(self, job: Job, deadline: float) -> bool:
        """Queue a prompt behind all others. False if its first token comes too late; the forecast is then spent."""
        while job.needed and not self._has_room(job):
            if not self._next_step(deadline):
                return False
        self.free_tokens -= job.needed
        left = job.uncomputed
        while left := left - self._take(left, job.length - left):
            if not self._next_step(deadline):
                return False
        self._prompt_work += self.info.draw_cost
        self._starting.append(job)
        fullest = min(self._budget, (self.info.max_step_tokens - len(self._streams)) * self._work_per_token)
        # Later arrivals will fill the rest of the step.
        return self.now + self.speed.seconds(self._streaming_work + max(self._prompt_work, fullest)) <= deadline

    @property
    def _budget(self) -> float:
        return self.pacer.prompt_budget(self._streaming_work if self._streams else 0.0)

    @property
    def _work_per_token(self) -> float:
        return self._prompt_work / self._prompt_tokens

    def _has_room(self, job: Job) -> bool:
        running = len(self._streams) + len(self._starting)
        fits = job.needed + running * self.info.page_size <= self.free_tokens
        return not running or (running < self.max_sequences and fits)

    def _take(self, count: int, position: int) -> int:
        """Put as many of these tokens in the step as it has room for."""
        cost = self.pacer.token_work(position)
        affordable = math.ceil((self._budget - self._prompt_work) / cost)
        taken = max(0, min(count, affordable, self.info.max_step_tokens - len(self._streams) - self._prompt_tokens))
        self._prompt_work += taken * self.pacer.token_work(position + taken // 2)
        self._prompt_tokens += taken
        return taken

    def _next_step(self, deadline: float) -> bool:
        self.now += self.speed.seconds(self._streaming_work + self._prompt_work)
        self.free_tokens -= len(self._streams)
        self._step += 1
        for job in self._starting:
            self.add_stream(job, drawn=1)
        self._starting, self._prompt_work, self._prompt_tokens = [], 0.0, 0
        while self._streams and self._streams[0].last_step < self._step:
            ended = heappop(self._streams)
            self._streaming_work -= ended.work
            self.free_tokens += ended.held
        return self.now <= deadline
