"""Merges the tokens of fast streams, so that the cost of delivery does not grow with the engine's speed."""

import asyncio
import time
from collections.abc import Callable

WINDOW_SECONDS = 0.05  # the longest that anything is held
BUSY = 25  # repeats in a window, from all streams together; up to this many go out at once
# Delivery takes cores from a step, which may then outlast a window. If that ended the holding, it would never resume.
PERSISTENCE_SECONDS = 1.0

Wake = Callable[[], None]


class Holdback:
    """Only a stream's second delivery in a window counts as load: where steps are slower, holding merges nothing."""

    def __init__(self) -> None:
        self._window_end = 0.0
        self._seen: set[Wake] = set()
        self._repeats = 0
        self._busy_until = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._held: dict[Wake, None] = {}

    def deliver(self, wake: Wake) -> None:
        """Call `wake` now or, under load, once when the window ends."""
        now = time.monotonic()
        if now >= self._window_end:
            self._window_end = now + WINDOW_SECONDS
            self._seen.clear()
            self._repeats = 0
            self._release()
        if wake in self._seen:
            self._repeats += 1
        self._seen.add(wake)
        if self._repeats > BUSY:
            self._busy_until = now + PERSISTENCE_SECONDS
        if now >= self._busy_until:
            wake()
            return
        if not self._held:
            self._timer = asyncio.get_running_loop().call_later(self._window_end - now, self._release)
        self._held[wake] = None

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
        held = self._held
        self._held = {}
        for wake in held:
            wake()
