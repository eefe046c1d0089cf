"""The thread that makes every call into Triton. Each one blocks until the server's process has answered."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

logger = logging.getLogger(__name__)

# Asking whether a request was cancelled costs as much as sending. The more requests there are, the less of the engine
# a cancelled one takes, so the less often each is asked about.
_POLLS_PER_SECOND = 32
_MIN_POLL_SECONDS = 0.5
_MAX_POLL_SECONDS = 2.0

Call = Callable[[], object]
_Job = tuple[Call, "asyncio.Future[None]"]


class Sender:
    """Use it from the loop that it was given."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._watched: dict[Any, Call] = {}
        self._thread = threading.Thread(target=self._run, name="headrace-sender", daemon=True)
        self._thread.start()

    def call(self, call: Call) -> "asyncio.Future[None]":
        """Calls are made in order, each exactly once, even if its future is cancelled."""
        done = self._loop.create_future()
        self._jobs.put((call, done))
        return done

    def watch(self, response_sender: Any, on_cancel: Call) -> None:
        """Until `unwatch`, run `on_cancel` on the loop once Triton says that the request was cancelled."""
        self._watched[response_sender] = on_cancel

    def unwatch(self, response_sender: Any) -> None:
        self._watched.pop(response_sender, None)

    def close(self) -> None:
        """Make the calls that are left, and end the thread."""
        self._jobs.put(None)
        self._thread.join()

    def _run(self) -> None:
        polled = 0.0
        while self._make_calls(self._take_jobs()):
            pause = min(max(len(self._watched) / _POLLS_PER_SECOND, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)
            if time.monotonic() >= polled + pause:
                _logging_errors(self._poll)
                polled = time.monotonic()

    def _make_calls(self, jobs: list[_Job | None]) -> bool:
        """False once closed."""
        for call, _ in filter(None, jobs):
            _logging_errors(call)
        if jobs:  # one wake-up of the loop for all of them
            self._loop.call_soon_threadsafe(_resolve, [done for _, done in filter(None, jobs)])
        return None not in jobs

    def _take_jobs(self) -> list[_Job | None]:
        jobs = []
        with suppress(queue.Empty):
            jobs.append(self._jobs.get(timeout=_MIN_POLL_SECONDS))
            jobs += [self._jobs.get_nowait() for _ in range(self._jobs.qsize())]
        return jobs

    def _poll(self) -> None:
        for response_sender, on_cancel in self._watched.copy().items():
            if response_sender.is_cancelled():
                self.unwatch(response_sender)
                self._loop.call_soon_threadsafe(on_cancel)


def _resolve(futures: list["asyncio.Future[None]"]) -> None:
    for future in futures:
        if not future.cancelled():
            future.set_result(None)


def _logging_errors(call: Call) -> None:
    try:
        call()
    except Exception:  # the thread serves every other request too
        logger.exception("A call into Triton failed")
