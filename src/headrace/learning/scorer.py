"""Runs a head off the event loop, for all who wait at once: its examples are then read from memory only once."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from headrace.learning.head import Evidence, Floats, Head
from headrace.tasks import start_shared

_ROWS_A_TURN = 128  # a long request takes turns with the others


class _Waiter(NamedTuple):
    vectors: Floats
    answer: "asyncio.Future[Evidence]"


class Scorer:
    _thread = ThreadPoolExecutor(1, "classifiers")  # one for all, since the limit on threads is the process's

    def __init__(self, head: Head) -> None:
        self._head = head
        self._libraries = ThreadpoolController().select(user_api="blas")
        self._waiting: deque[_Waiter] = deque()
        self._worker: asyncio.Task[None] | None = None

    async def weigh(self, vectors: Floats) -> AsyncIterator[Evidence]:
        """In parts, between which the event loop is free."""
        for first in range(0, len(vectors), _ROWS_A_TURN):
            yield await self._take_turn(vectors[first : first + _ROWS_A_TURN])

    async def _take_turn(self, vectors: Floats) -> Evidence:
        waiter = _Waiter(vectors, asyncio.get_running_loop().create_future())
        self._waiting.append(waiter)
        if self._worker is None or self._worker.done():
            self._worker = start_shared(self._work())
        return await waiter.answer

    async def _work(self) -> None:
        while self._waiting:
            batch = []
            rows = 0
            while self._waiting and rows < _ROWS_A_TURN:
                batch.append(self._waiting.popleft())
                rows += len(batch[-1].vectors)
            outcome = asyncio.wrap_future(self._thread.submit(self._weigh, batch))
            await asyncio.wait([outcome])
            _answer(batch, outcome)

    def _weigh(self, batch: list[_Waiter]) -> Evidence:
        with self._libraries.limit(limits=1):  # the other cores belong to the kernels
            return self._head.weigh(np.concatenate([waiter.vectors for waiter in batch]))


def _answer(batch: list[_Waiter], outcome: "asyncio.Future[Evidence]") -> None:
    first = 0
    for vectors, answer in batch:
        rows = slice(first, first + len(vectors))
        first = rows.stop
        if answer.cancelled():
            continue
        if error := outcome.exception():
            answer.set_exception(error)
        else:
            answer.set_result(outcome.result().of(rows))
