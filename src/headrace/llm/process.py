"""The engine's process, from its start to its end."""

import os
import socket
import subprocess
import sys

from headrace import errors
from headrace.backends.interface import Progress
from headrace.engine.framing import FrameReader, frame
from headrace.engine.messages import Failed, FromEngine, Loading, Ready, Start

_READ_BYTES = 1 << 16
_EXIT_SECONDS = 5


class EngineProcess:
    """Starts at once, so that the engine's imports run beside the front's. It exits by itself if the front dies."""

    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair()
        self._frames: FrameReader[FromEngine] = FrameReader(FromEngine)
        self._parent = os.getpid()
        # The engine finds modules where we do, and not in whatever folder we were started in.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "PYTHONSAFEPATH": "1"}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "headrace.engine", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=environment,
            )

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def load(self, start: Start, progress: Progress) -> Ready:
        """Block until the engine has loaded the model, or raise the error that stopped it."""
        try:
            self.socket.sendall(frame(start))
        except ConnectionError:
            raise self.death() from None
        while True:
            for message in self.receive():
                match message:
                    case Loading():
                        progress(message.done_bytes, message.total_bytes)
                    case Failed():
                        raise getattr(errors, message.error, errors.HeadraceError)(message.message)
                    case Ready():
                        return message

    def receive(self) -> list[FromEngine]:
        """The messages that one read of the socket completes."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except ConnectionError:
            data = b""
        if not data:
            raise self.death()
        return self._frames.feed(data)

    def death(self) -> errors.EngineDeadError:
        """Reap an engine that has gone, and say how it ended."""
        status = self._wait()
        cause = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        return errors.EngineDeadError(f"the engine's process {cause}")

    def stop(self) -> None:
        """End the process and wait for it. Safe from any thread, and more than once."""
        if os.getpid() != self._parent:  # a fork of the front that exits must leave the engine alone
            return
        self._process.terminate()
        self._wait()

    def _wait(self) -> int:
        try:
            return self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()
