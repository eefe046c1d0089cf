"""Tensor parallelism: a process for each rank, behind one `Backend`.

The engine's process is no rank itself. So it is never caught inside a collective, and always sees a rank die.
"""

import atexit
import logging
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from headrace.backends.interface import BackendInfo, Chunk, Drawn, PageCopy, Progress
from headrace.backends.torch.draw_checks import DrawChecks
from headrace.backends.torch.sharding import Rank, check_ranks
from headrace.backends.torch.step_checks import blaming_arguments
from headrace.backends.torch.step_messages import ADAPTER_FOLLOWS, Answer, StepWriter
from headrace.config import EngineConfig
from headrace.errors import EngineDeadError, HeadraceError
from headrace.models.blocks import Vector
from headrace.models.load import load_configured

logger = logging.getLogger(__name__)


class Ranks:
    """If a rank dies once all have loaded, this ends the others and then its own process, which fails every request."""

    def __init__(self, config: EngineConfig, model_path: str, tokenizer_size: int, progress: Progress) -> None:
        count = config.tensor_parallel_size
        check_ranks(load_configured(Path(model_path), config), count)
        self._processes: list[BaseProcess] = []
        self._pipes: list[Connection] = []
        self._writer = StepWriter()
        self._ending = threading.Lock()  # whoever takes it ends the ranks
        context = multiprocessing.get_context("spawn")
        try:
            with socket.create_server(("127.0.0.1", 0)) as rendezvous:
                for number in range(count):
                    ours, theirs = context.Pipe()
                    arguments = (theirs, rendezvous, Rank(number, count), config, model_path, tokenizer_size)
                    process = context.Process(target=_run_rank, args=arguments, name=f"rank {number}")
                    with theirs:
                        process.start()
                    self._processes.append(process)
                    self._pipes.append(ours)
            self.info = self._await_loading(progress)
        except BaseException:
            self.close()
            raise
        assert self.info.vocabulary_size
        self._draw_checks = DrawChecks(self.info.vocabulary_size)
        self._hidden_states: Vector | None = None
        atexit.register(self.close)
        threading.Thread(target=self._watch, name="watch ranks", daemon=True).start()

    def step(self, copies: Sequence[PageCopy], chunks: Sequence[Chunk]) -> list[Drawn]:
        with blaming_arguments():
            self._draw_checks.check(chunks)  # here, as only one rank sees the draws and all must refuse together
        for_first, for_others = self._writer.write(copies, chunks)
        first, *others = self._pipes
        try:
            first.send_bytes(for_first)
            for pipe in others:
                pipe.send_bytes(for_others)
            answer: Answer | ValueError = first.recv()
        except (EOFError, OSError):
            raise EngineDeadError("a rank has ended") from None
        if isinstance(answer, ValueError):
            raise answer
        self._hidden_states = answer.hidden_states
        return answer.drawn

    def hidden_states(self) -> Vector:
        assert self._hidden_states is not None
        return self._hidden_states

    def load_adapter(self, place: int, path: str) -> None:
        try:
            for pipe in self._pipes:
                pipe.send_bytes(ADAPTER_FOLLOWS)
                pipe.send((place, path))
            errors = [pipe.recv() for pipe in self._pipes]
        except (EOFError, OSError):
            raise EngineDeadError("a rank has ended") from None
        for error in filter(None, errors):
            raise error

    def close(self) -> None:
        with self._ending:
            self._end_ranks()

    def _await_loading(self, progress: Progress) -> BackendInfo:
        loaded: dict[int, tuple[int, int]] = {}
        infos: dict[int, BackendInfo] = {}
        while len(infos) < len(self._pipes):
            ready = wait(self._pipes)
            number = next(number for number, pipe in enumerate(self._pipes) if pipe in ready)
            try:
                message = self._pipes[number].recv()
            except (EOFError, OSError):
                raise EngineDeadError(f"{_fate(self._processes[number])} while loading") from None
            if isinstance(message, HeadraceError):
                raise message
            if isinstance(message, BackendInfo):
                infos[number] = message
                continue
            loaded[number] = message
            if len(loaded) == len(self._pipes):
                progress(sum(done for done, _ in loaded.values()), sum(total for _, total in loaded.values()))
        return infos[0]

    def _watch(self) -> None:
        by_sentinel: dict[object, BaseProcess] = {process.sentinel: process for process in self._processes}
        dead = by_sentinel[wait([process.sentinel for process in self._processes])[0]]
        with self._ending:
            if self._processes:  # or they were ended on purpose
                logger.error("%s, so the engine stops", _fate(dead))
                self._end_ranks()
                os._exit(1)

    def _end_ranks(self) -> None:
        for process in self._processes:
            process.kill()
        while self._processes:
            self._processes.pop().join()


def _fate(process: BaseProcess) -> str:
    process.join()
    status = process.exitcode or 0
    if status < 0:
        return f"{process.name} was ended by signal {-status}"
    return f"{process.name} exited with status {status}"


def _run_rank(*arguments: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and is the front's to handle
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    from headrace.backends.torch.rank_process import serve  # only the ranks import PyTorch

    serve(*arguments)


def _exit_with_parent() -> None:
    """From a thread of its own, as the rank's main one may be waiting in a collective."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
