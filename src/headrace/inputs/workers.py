"""Where rendering and tokenising run. Work waits only for work of its own size, and none stalls a stream."""

import asyncio
import contextvars
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# Sizes are in characters.
INLINE_SIZE = 8192  # about 2 ms of tokenising
MEDIUM_SIZE = 65_536
_SIZE_OF_A_VALUE = 32


class Workers:
    """A large job takes a hundred times its text's memory, so those run one at a time."""

    def __init__(self) -> None:
        self._medium = ThreadPoolExecutor(2, "headrace-text")
        self._large = ThreadPoolExecutor(1, "headrace-large-text")
        self._counting = ThreadPoolExecutor(1, "headrace-counting")

    async def run(self, work: Callable[[], T], size: int, unbounded: bool = False) -> T:
        """`unbounded` work goes on past the context, so it may take longer than any prompt."""
        if size <= INLINE_SIZE:
            return work()
        if size <= MEDIUM_SIZE:
            threads = self._medium
        elif unbounded:
            threads = self._counting
        else:
            threads = self._large
        context = contextvars.copy_context()  # which holds the tenant
        return await asyncio.get_running_loop().run_in_executor(threads, context.run, work)


def size_of(value: object) -> int:
    """Of nested lists, mappings and strings. The count stops as soon as it is known to be large."""
    size = 0
    pending = [value]
    while pending and size <= MEDIUM_SIZE:
        value = pending.pop()
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, list | tuple | Mapping):
            size += len(value) * _SIZE_OF_A_VALUE
            if size <= MEDIUM_SIZE:
                pending += [*value, *value.values()] if isinstance(value, Mapping) else value
    return size
