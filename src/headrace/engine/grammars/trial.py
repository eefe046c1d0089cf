"""A new grammar is first compiled in a process that can be killed, since it may take any time, memory or stack."""

import subprocess
import sys
import threading
from multiprocessing.connection import Connection, Pipe

import msgspec

from headrace.engine.grammars.parser import TokenizerSpec
from headrace.engine.grammars.source import GrammarSource

STACK_BYTES = 4 << 20  # of a trial; the engine compiles with more
CANCEL = b""

_POLL_SECONDS = 0.01


class Trial(msgspec.Struct):
    source: GrammarSource
    cpu_seconds: float


class Verdict(msgspec.Struct):
    grammar: str | None = None  # in llguidance's form, if it compiled
    unenforced: tuple[str, ...] = ()
    memory_bytes: int = 0
    problem: str = ""
    out_of_time: bool = False


class TrialRunner:
    """The link to a process of `trial_server.py`, which ends when ours does. Use it from one thread."""

    def __init__(self, tokenizer: TokenizerSpec) -> None:
        self._tokenizer = tokenizer
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection

    def start(self) -> None:
        """Unless it is running. It loads the tokenizer while the caller goes on."""
        if self._process is not None:
            if self._process.poll() is None:
                return
            self._connection.close()
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-m", "headrace.engine.grammars.trial_server", str(theirs.fileno())]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        self._connection.send_bytes(msgspec.msgpack.encode(self._tokenizer))

    def run(self, trial: Trial, cancelled: threading.Event) -> Verdict:
        self.start()
        self._connection.send_bytes(msgspec.msgpack.encode(trial))
        while not self._connection.poll(_POLL_SECONDS):
            if cancelled.is_set():
                self._connection.send_bytes(CANCEL)
                break
        return msgspec.msgpack.decode(self._connection.recv_bytes(), type=Verdict)
