"""Starts another engine when one has ended."""

import logging
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from headrace.backends.interface import Progress
from headrace.engine.messages import Ready, Start
from headrace.errors import HeadraceError
from headrace.process.engine_process import EngineProcess

logger = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 30.0
STEADY_SECONDS = 60.0  # an engine that lasted this long puts the pause back to the first


class Supervisor:
    """Loading blocks, so a restart has a thread of its own, and needs no event loop."""

    def __init__(self, turns: int | None = None) -> None:
        """Engines that are given the same open file as `turns` take turns at the cores."""
        self._turns = turns
        # Made absolute now, as the program may be in another folder by the time of a restart.
        self._module_paths = [str(Path(entry).absolute()) for entry in sys.path]
        self.process = EngineProcess(self._module_paths, self._turns)  # the latest, which may be loading or dead
        self._stopped = threading.Event()
        self._spawning = threading.Lock()  # so that `stop` cannot miss a process that is just being made
        self._pause = FIRST_PAUSE_SECONDS

    def load(self, start: Start, progress: Progress) -> Ready:
        from headrace.process.model_files import ModelFiles  # late, so that the engine's process starts first

        self._files = ModelFiles(Path(start.model_path))
        start = replace(start, model_path=str(self._files.path))
        ready = self.process.load(start, progress)
        # Requests have been checked against this length, so a successor must offer the same.
        self._start = replace(start, config=replace(start.config, max_model_len=ready.max_model_len))
        self._ready_at = time.monotonic()
        return ready

    def restart(self, cause: HeadraceError, on_ready: Callable[[EngineProcess], None]) -> None:
        """Try until an engine has loaded, and call `on_ready` with it from another thread."""
        if time.monotonic() - self._ready_at >= STEADY_SECONDS:
            self._pause = FIRST_PAUSE_SECONDS
        threading.Thread(target=self._restart, args=(cause, on_ready), name="restart engine", daemon=True).start()

    def stop(self) -> None:
        """End the engine for good. Safe from any thread, and more than once."""
        if self.process.is_inherited:  # a fork of the front that exits must leave the engine alone
            return
        with self._spawning:
            self._stopped.set()
        self.process.stop()

    def _restart(self, cause: Exception, on_ready: Callable[[EngineProcess], None]) -> None:
        while not self._stopped.is_set():
            logger.error("Restarting the engine in %g s: %s", self._pause, cause)
            self.process.stop()
            self.process.close()
            self._stopped.wait(self._pause)
            self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)
            try:
                self._files.check_unchanged()
                with self._spawning:
                    if self._stopped.is_set():
                        break
                    self.process = EngineProcess(self._module_paths, self._turns)
                self.process.load(self._start, lambda done, total: None)
                self._files.check_unchanged()  # again, as loading takes a while
            except (HeadraceError, OSError) as error:
                cause = error
            else:
                logger.info("The engine is running again.")
                self._ready_at = time.monotonic()
                on_ready(self.process)
                return
        self.process.close()
