"""The engine's process, from its start to its end."""

import os
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Sequence

from headrace import errors
from headrace.backends.interface import Progress
from headrace.engine.framing import FrameReader, frame
from headrace.engine.messages import Failed, FromEngine, Loading, Ready, Start

_READ_BYTES = 1 << 16
_BUFFER_BYTES = 1 << 20  # a busy engine writes once a step, and macOS would take only 8 KiB of it
_EXIT_SECONDS = 5
# A terminal or a service manager sends these to all our processes, but the engine must outlast the front's drain.
_FRONTS_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

FORKED = "the engine belongs to the process that this one was forked from: load the model after forking, or use threads"


class EngineProcess:
    """Starts at once, so that the engine's imports run beside the front's. It exits by itself if the front dies."""

    def __init__(self, module_paths: Sequence[str], turns: int | None = None) -> None:
        self.is_inherited = False  # true in a fork of the front, which must leave the engine to its parent
        self.socket, channel = socket.socketpair()
        self.lifeline, lifeline = socket.socketpair()
        for end in (self.socket, channel):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        _processes.add(self)
        self._frames: FrameReader[FromEngine] = FrameReader(FromEngine)
        # The engine finds modules where we do, and not in whatever folder we were started in.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(module_paths), "PYTHONSAFEPATH": "1"}
        environment.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's pool would only spin beside ours
        theirs = [channel.fileno(), lifeline.fileno()]
        if turns is not None:
            theirs.append(turns)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FRONTS_SIGNALS)  # inherited, so it holds from the first moment
        try:
            with channel, lifeline:
                command = [sys.executable, "-m", "headrace.engine", *map(str, theirs)]
                self._process = subprocess.Popen(command, pass_fds=theirs, stdin=subprocess.DEVNULL, env=environment)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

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

    def kill(self) -> None:
        self._process.kill()

    def stop(self) -> None:
        """End the process and wait for it. Safe from any thread, and more than once."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.socket.close()
        self.lifeline.close()

    def _wait(self) -> int:
        try:
            return self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()


_processes: "weakref.WeakSet[EngineProcess]" = weakref.WeakSet()


def _disown_all() -> None:
    """A fork that kept the sockets could read its parent's answers, and would keep an orphaned engine alive."""
    for process in _processes:
        process.is_inherited = True
        process.close()


os.register_at_fork(after_in_child=_disown_all)
