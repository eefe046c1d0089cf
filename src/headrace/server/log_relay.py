"""Output that never blocks. Whoever reads the log may stop, and the server must not stop with them.

A pipe of our own takes the place of the descriptor, so this also holds for native libraries and for child processes,
such as the engine's and Ray's.
"""

import atexit
import faulthandler
import os
import stat
import threading
from select import select

_STDOUT, _STDERR = 1, 2
_MOST_HELD_BYTES = 1 << 20
_READ_BYTES = 1 << 16  # all that a pipe holds, so a read ends where a write did
_EXIT_SECONDS = 1  # for the last lines to be written


class Relay:
    """One thread always empties our pipe, and another waits for the reader. What does not fit between is dropped."""

    def __init__(self, descriptor: int) -> None:
        self.target = os.dup(descriptor)
        self.dropped_lines = 0
        self._untold_lines = 0  # dropped since the log last said so
        self._held = bytearray()
        self._writing = False
        self._changed = threading.Condition()

        self._source, inlet = os.pipe()
        os.dup2(inlet, descriptor)
        os.close(inlet)
        for job in (self._collect, self._forward):
            threading.Thread(target=job, name="log", daemon=True).start()

    def flush(self) -> None:
        """Wait a moment for all that has been written so far."""
        with self._changed:
            self._changed.wait_for(self._is_empty, _EXIT_SECONDS)

    def _is_empty(self) -> bool:
        unread, _, _ = select([self._source], [], [], 0)
        return not (unread or self._held or self._writing)

    def _collect(self) -> None:
        while True:
            select([self._source], [], [])
            with self._changed:  # so that `flush` finds each byte either in the pipe or held
                chunk = os.read(self._source, _READ_BYTES)
                if not chunk:
                    return
                if len(self._held) + len(chunk) <= _MOST_HELD_BYTES:
                    self._held += chunk
                else:
                    self.dropped_lines += chunk.count(b"\n")
                    self._untold_lines += chunk.count(b"\n")
                self._changed.notify_all()

    def _forward(self) -> None:
        while True:
            with self._changed:
                self._writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._held)
                batch = self._take_held()
                self._writing = True
            lost = self._write(batch)
            with self._changed:
                self.dropped_lines += lost.count(b"\n")

    def _take_held(self) -> bytearray:
        batch = self._held
        self._held = bytearray()
        if self._untold_lines:
            batch += b"\nLines that were dropped because nobody read the log: %d\n" % self._untold_lines
            self._untold_lines = 0
        return batch

    def _write(self, batch: bytearray) -> bytearray:
        """Gives what is left if the reader has gone."""
        while batch:
            try:
                del batch[: os.write(self.target, batch)]
            except BlockingIOError:  # the descriptor came to us non-blocking
                select([], [self.target], [])
            except OSError:
                break
        return batch


_relays: dict[int, Relay] = {}


def relay_output(*, terminals: bool) -> None:
    """From now on, writing to stdout or stderr never blocks. A terminal can stall too, but progress bars need it."""
    for descriptor in (_STDOUT, _STDERR):
        if descriptor in _relays or not _can_stall(descriptor, terminals):
            continue
        relay = _relays[descriptor] = Relay(descriptor)
        atexit.register(relay.flush)
        if descriptor == _STDERR and faulthandler.is_enabled():
            faulthandler.enable(relay.target)  # no thread outlives a crash to pass its report on


def dropped_lines() -> int:
    return sum(relay.dropped_lines for relay in _relays.values())


def _can_stall(descriptor: int, terminals: bool) -> bool:
    mode = os.fstat(descriptor).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or (terminals and os.isatty(descriptor))
