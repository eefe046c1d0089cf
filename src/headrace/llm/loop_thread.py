"""An event loop on a thread of its own, through which plain, blocking code uses an engine."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import TypeVar

from headrace.errors import EngineDeadError
from headrace.process.engine_process import FORKED

T = TypeVar("T")


class LoopThread:
    """It stops when it is dropped, and then calls `close` on its thread."""

    def __init__(self, close: Callable[[], None]) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=_serve, args=(self._loop, close), name="headrace", daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)

    def wait(self, work: Callable[[], Coroutine[None, None, T]]) -> T:
        if not self._stop.alive:
            raise EngineDeadError("the engine has been shut down")
        if not self._thread.is_alive():  # a fork keeps only the thread that made it
            raise EngineDeadError(FORKED)
        future = asyncio.run_coroutine_threadsafe(work(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, this aborts the work

    def shutdown(self) -> None:
        self._stop()
        self._thread.join()


def _serve(loop: asyncio.AbstractEventLoop, close: Callable[[], None]) -> None:
    loop.run_forever()
    close()
    calls = asyncio.all_tasks(loop)  # from other threads; they fail now
    if calls:
        loop.run_until_complete(asyncio.wait(calls))
    loop.close()
