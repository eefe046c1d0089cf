"""Tells an engine that hangs from one that is only slow."""

import contextlib
import socket

TICK_SECONDS = 1.0
SILENT_TICKS = 10


class Watchdog:
    """It counts ticks, so that time for which the front itself stood still is not held against the engine."""

    def __init__(self, lifeline: socket.socket, step_timeout: float) -> None:
        lifeline.setblocking(False)
        self._lifeline = lifeline
        self._step_timeout = step_timeout
        self._silent = 0  # ticks since the engine last gave a sign of life
        self._stalled = 0  # ticks for which it has owed a step

    def saw_step(self) -> None:
        self._silent = self._stalled = 0

    def tick(self, has_work: bool) -> str | None:
        """What is wrong with the engine, if anything."""
        self._silent += 1
        self._stalled = self._stalled + 1 if has_work else 0
        with contextlib.suppress(OSError):  # an engine that has ended shows on its main socket
            self._lifeline.send(b"?")
            if self._lifeline.recv(64):
                self._silent = 0
        if self._silent > SILENT_TICKS:
            return f"the engine hangs: it gave no sign of life for {SILENT_TICKS * TICK_SECONDS:g} seconds"
        waited = (self._stalled - 1) * TICK_SECONDS  # the work may have come just before the first tick
        if waited >= self._step_timeout:
            return f"the engine hangs: a step has taken longer than step_timeout, {self._step_timeout:g} seconds"
        return None
