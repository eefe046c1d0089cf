"""Engines that each want all the cores take turns at them, or their threads would spin against each other.

A turn is a lock on one byte of a file that they share, so the OS frees it when its holder dies. Whoever is next holds a
second byte, the gate, which the present holder must pass to get another turn.
"""

import fcntl
import time

TURN_SECONDS = 0.03  # or one step, if that is longer
PATIENCE_SECONDS = 1.0  # an engine that holds on for longer may be stopped, so the others go on without it
_POLL_SECONDS = 0.0005
_GATE = 0
_TURN = 1


class Turns:
    def __init__(self, file: int) -> None:
        self.waited_seconds = 0.0
        self._file = file
        self._ends: float | None = None  # while this engine has the turn
        self._has_waited_in_vain = False

    def take(self) -> None:
        """Call this before each step."""
        now = time.monotonic()
        if self._ends is not None and now < self._ends:
            return
        self.give_up()
        deadline = now if self._has_waited_in_vain else now + PATIENCE_SECONDS
        has_turn = self._lock(_GATE, deadline) and self._lock(_TURN, deadline)
        self._unlock(_GATE)
        self.waited_seconds += time.monotonic() - now
        self._has_waited_in_vain = not has_turn
        if has_turn:
            self._ends = time.monotonic() + TURN_SECONDS

    def give_up(self) -> None:
        """Call this before sleeping."""
        if self._ends is not None:
            self._unlock(_TURN)
            self._ends = None

    def _lock(self, byte: int, deadline: float) -> bool:
        while True:
            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
            except (BlockingIOError, PermissionError):  # systems differ in which they raise
                if time.monotonic() >= deadline:
                    return False
                time.sleep(_POLL_SECONDS)
            else:
                return True

    def _unlock(self, byte: int) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, byte)
