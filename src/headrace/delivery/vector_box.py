"""Where the vectors of a pooling request wait for their reader. They all come at once."""

import asyncio
import time
from collections.abc import Callable

from headrace.engine.messages import Update
from headrace.errors import GenerationError
from headrace.outputs import RequestMetrics


class VectorBox:
    def __init__(self, request_id: str, abort: Callable[[str], None]) -> None:
        self.request_id = request_id
        self.unfinished = 1
        self.metrics = RequestMetrics(time.monotonic())
        self.finish_reasons = ["error"]
        self.lengths = [0]  # it generates nothing
        self.vectors = b""
        self.cached_tokens = 0
        self._abort = abort
        self._error: Exception | None = None
        self._ended = asyncio.Event()

    async def wait(self) -> None:
        """Until the vectors are here. Raises the request's error if it failed. Cancelling aborts it."""
        try:
            await self._ended.wait()
        finally:
            if self.unfinished:
                self._abort(self.request_id)
        if self._error:
            raise self._error

    def put(self, update: Update) -> None:
        if update.vectors is None:
            self.fail(GenerationError(str(update.error)))
            return
        self.vectors = update.vectors
        self.cached_tokens = update.cached_tokens or 0
        self.metrics.note_first_token(update.queued_seconds or 0)
        self._end("stop")

    def put_abort(self) -> None:
        self._error = GenerationError("the request was aborted")
        self._end("abort")

    def fail(self, error: Exception) -> None:
        self._error = error
        self._end("error")

    def _end(self, reason: str) -> None:
        self.finish_reasons = [reason]
        self.unfinished = 0
        self.metrics.finished_time = time.monotonic()
        self._ended.set()
