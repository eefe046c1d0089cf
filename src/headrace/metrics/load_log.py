"""One log line every few seconds under load. Steps drive it, so an idle server neither logs nor wakes."""

import logging
from typing import NamedTuple

from headrace.metrics.recorder import Recorder

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 5.0


class _Mark(NamedTuple):
    seconds: float
    answers: int
    prompt_tokens: int
    cached_tokens: int
    generation_tokens: int
    prompt_seconds: float
    generation_seconds: float


class LoadLog:
    def __init__(self, recorder: Recorder, heading: str = "") -> None:
        self._recorder = recorder
        self._heading = heading
        self._mark = self._read(float("-inf"))
        self._idle_since: float | None = float("-inf")

    def __call__(self, now: float) -> None:
        if self._idle_since is not None and now - self._idle_since > INTERVAL_SECONDS:
            self._mark = self._read(now)  # a long pause must not dilute the rates
        elif now - self._mark.seconds >= INTERVAL_SECONDS:
            before = self._mark
            self._mark = self._read(now)
            self._log(_Mark._make(new - old for new, old in zip(self._mark, before, strict=True)))
        stats = self._recorder.stats
        self._idle_since = None if stats.running or stats.waiting else now

    def _read(self, now: float) -> _Mark:
        totals = self._recorder.totals
        return _Mark(
            now,
            totals.finished.total(),
            totals.prompt_tokens,
            totals.cached_tokens,
            totals.generation_tokens,
            totals.prompt_seconds,
            totals.generation_seconds,
        )

    def _log(self, change: _Mark) -> None:
        logger.info(
            "%s%.1f requests/s; %.0f tokens/s in (%.0f%% cached), %.0f out; %d running, %d waiting; KV cache %.0f%%; "
            "time %.0f%% prompts, %.0f%% generation",
            self._heading,
            change.answers / change.seconds,
            change.prompt_tokens / change.seconds,
            100 * change.cached_tokens / (change.prompt_tokens or 1),
            change.generation_tokens / change.seconds,
            self._recorder.stats.running,
            self._recorder.waiting,
            100 * self._recorder.kv_usage,
            100 * change.prompt_seconds / change.seconds,
            100 * change.generation_seconds / change.seconds,
        )
