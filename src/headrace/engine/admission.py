"""Whether a request may join the queue. Only the engine can say, since only it knows what is cached."""

import math
from collections import deque
from collections.abc import Callable

from headrace.backends.interface import BackendInfo
from headrace.config import EngineConfig
from headrace.engine.backlog import Backlog, key_of
from headrace.engine.forecast import Forecast, Job, Speedometer
from headrace.engine.messages import Add, Refused
from headrace.engine.pacer import Pacer
from headrace.engine.prefix_cache import PrefixCache
from headrace.engine.scheduler import Scheduler
from headrace.engine.sequence import Sequence

_AIM = 0.8  # the share of max_ttft that a forecast may use up; the rest is for changes in speed
_AIM_IF_SPARSE = 0.9  # with so few sequences that a refusal may leave the engine idle; their forecast is short, too
_SPARSE = 2  # a prompt, and an answer that is ending
_FRESH = 0.05  # the share of max_ttft for which a forecast is kept, so that its cost does not grow with the queue
_LONG_QUEUE, _CLOSED = 0.6, 0.15  # shares of max_ttft: such a queue outlasts such a pause in admissions
_MAX_CLOSED_SECONDS = 0.3
_REMEMBERED_ANSWERS = 32
_MAX_RETRY_SECONDS = 60


class Admission:
    def __init__(
        self,
        config: EngineConfig,
        info: BackendInfo,
        cache: PrefixCache,
        scheduler: Scheduler,
        pacer: Pacer,
        clock: Callable[[], float],
    ) -> None:
        self.backlog = Backlog()
        self.speed = Speedometer(info)
        self._config = config
        self._info = info
        self._cache = cache
        self._scheduler = scheduler
        self._pacer = pacer
        self._clock = clock
        self._forecast: Forecast | None = None  # None if the queue already reaches past max_ttft
        self._fresh_until = -math.inf
        self._answers: deque[float] = deque(maxlen=_REMEMBERED_ANSWERS)  # lengths; infinite for one that was cut off

    def judge(self, spec: Add, choices: list[Sequence]) -> Refused | None:
        """Count a request in, or say why not. The scheduler must not have its choices yet."""
        key, config = key_of(spec), self._config
        self._estimate(choices, self.backlog.shared(key))
        uncached = sum(choice.uncached for choice in choices)
        queued, bound = self.backlog.tokens, config.max_num_queued_tokens
        if not spec.refusable or not (self._scheduler.running or self._scheduler.waiting):
            self._fresh_until = -math.inf
        elif queued and queued + uncached > bound:
            cause = f"{queued} uncached tokens are queued, and {uncached} more would pass the limit of {bound}"
            return self._refuse(spec, "max_num_queued_tokens", cause, uncached)
        elif config.max_ttft and not self._is_in_time(choices, spec.arrived, config.max_ttft):
            cause = f"the first token would not come within {config.max_ttft:g} seconds"
            return self._refuse(spec, "max_ttft", cause, uncached, self._closed_seconds(config.max_ttft))
        self.backlog.add(spec.request, key, uncached)
        return None

    def learn(self, ended: Sequence) -> None:
        """Most requests allow far longer answers than they get, and would seem to hold their places for ever."""
        if ended.generated:
            self._answers.append(math.inf if len(ended.tokens) >= ended.request.max_length else ended.generated)

    def _estimate(self, choices: list[Sequence], shared: int) -> None:
        first, *others = choices
        match, size, length = self._scheduler.look_up(first), self._info.page_size, len(first.tokens)
        caching = self._config.enable_prefix_caching
        shared = min(shared, first.reusable) if caching else 0
        first.uncached = length - max(match.length, shared)
        if self._config.max_ttft:
            first.unshared = min(self._cache.pages_to_attach(match, length) * size, length - shared + size)
        for other in others:
            other.uncached = length - other.reusable if caching else length
            other.unshared = other.uncached + size

    def _is_in_time(self, choices: list[Sequence], arrived: float, target: float) -> bool:
        now, longest = self._clock(), max(self._answers, default=math.inf)
        if now > self._fresh_until:
            self._forecast, self._fresh_until = self._look_ahead(now, now + target, longest), now + _FRESH * target
        if self._forecast is None:
            return False
        trial = self._forecast.copy()
        aim = _AIM_IF_SPARSE if len(self._scheduler.running) + len(self._scheduler.waiting) <= _SPARSE else _AIM
        if all(trial.place(self._job(choice, longest), arrived + aim * target) for choice in choices):
            self._forecast = trial
        return self._forecast is trial

    def _look_ahead(self, now: float, horizon: float, longest: float) -> Forecast | None:
        scheduler, free_tokens = self._scheduler, self._cache.available * self._info.page_size
        forecast = Forecast(self._info, self._pacer, self.speed, scheduler.max_sequences, free_tokens, now)
        prompts = []
        for sequence in scheduler.running.values():
            if sequence.uncomputed == 1:
                forecast.add_stream(self._job(sequence, longest))
            else:
                prompts.append(sequence)
        placed = (forecast.place(self._job(each, longest), horizon) for each in (*prompts, *scheduler.waiting))
        return forecast if all(placed) else None

    def _job(self, sequence: Sequence, longest: float) -> Job:
        length, generated = len(sequence.tokens), sequence.generated
        outputs = int(
            min(sequence.request.max_length - length, longest - generated if longest > generated else math.inf)
        )
        own = sequence.unshared + generated
        if sequence.table in self._scheduler.running:
            return Job(length, sequence.uncomputed, outputs, held=own)
        return Job(length, min(own, length) if generated else sequence.uncached, outputs, needed=own)

    def _closed_seconds(self, target: float) -> float:
        """To tokenise a request and judge it takes cores from the steps, so the front spares us most of a flood."""
        is_long = self._forecast is None or self._forecast.now - self._clock() >= _LONG_QUEUE * target
        return min(_CLOSED * target, _MAX_CLOSED_SECONDS) if is_long else 0.0

    def _refuse(self, spec: Add, setting: str, cause: str, uncached: int, closed_seconds: float = 0.0) -> Refused:
        """It is worth another try once as much work has left the queue as the request brings."""
        seconds = math.ceil(self.speed.seconds(min(uncached, self.backlog.tokens)))
        return Refused(spec.request, setting, cause, max(1, min(seconds, _MAX_RETRY_SECONDS)), closed_seconds)
