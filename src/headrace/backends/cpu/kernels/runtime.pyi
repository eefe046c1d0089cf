from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

class Job:
    tasks: int
    seconds: float

class ThreadPool:
    def __init__(self, threads: int, /) -> None: ...
    def set_tracing(self, is_on: bool, /) -> None: ...
    def take_trace(self) -> list[Job]: ...

class Arena:
    def __init__(self, size: int, /) -> None: ...

class Buffer:
    def __init__(self, rows: int, width: int, /) -> None: ...
    def array(self) -> NDArray[np.float32]: ...

class Batch:
    def add(
        self,
        tokens: Sequence[int],
        start: int,
        pages: Sequence[int],
        kept: int,
        window_pages: Sequence[int] = (),
        drafted: int = 0,
        states: tuple[int | None, int] | None = None,
        second_segment: int | None = None,
        adapter: int | None = None,
    ) -> None: ...

class Op: ...

class KeepRows(Op):
    def __init__(self, buffers: Sequence[Buffer], /) -> None: ...

class Program:
    def __init__(self, ops: Sequence[Op], /) -> None: ...
    def run(self, pool: ThreadPool, batch: Batch, /) -> None: ...
    def seconds(self) -> list[float]: ...
    def jobs(self) -> list[list[Job]]: ...
