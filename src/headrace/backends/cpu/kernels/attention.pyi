from collections.abc import Sequence

from headrace.backends.cpu.kernels.runtime import Batch, Buffer, Op, ThreadPool

PAGE_SIZE: int

class KvCache:
    def __init__(self, pages: int, shapes: Sequence[tuple[int, int]], window: int = 0) -> None: ...
    @staticmethod
    def page_bytes(shapes: Sequence[tuple[int, int]], /) -> int: ...
    def check(self, batch: Batch, /) -> None: ...
    def touch(self, pool: ThreadPool, count: int, /) -> None: ...
    def copy_pages(self, pool: ThreadPool, copies: Sequence[tuple[int, int]], /) -> None: ...

class RopeAngles(Op):
    def __init__(self, frequencies: Sequence[float], gain: float, output: Buffer, /) -> None: ...

class Heads:
    def __init__(
        self,
        source: Buffer,
        size: int,
        angles: Buffer | None = None,
        norm_weight: Sequence[float] = (),
        norm_eps: float = 0.0,
    ) -> None: ...

class StoreKv(Op):
    def __init__(self, cache: KvCache, layer: int, keys: Heads, values: Heads, /) -> None: ...

class Scoring:
    def __init__(
        self,
        scale: float,
        cap: float = 0.0,
        sinks: Sequence[float] = (),
        growth_rate: float = 0.0,
        growth_period: int = 1,
    ) -> None: ...

class Attend(Op):
    def __init__(
        self, cache: KvCache, layer: int, queries: Heads, scoring: Scoring, output: Buffer, window: int, /
    ) -> None: ...

class AttendBothWays(Op):
    def __init__(
        self,
        queries: Heads,
        keys: Heads,
        values: Heads,
        score_scale: float,
        distance_bias: Sequence[float],
        output: Buffer,
        /,
    ) -> None: ...
