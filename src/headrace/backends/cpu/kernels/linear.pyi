import enum
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cpu.kernels.runtime import Arena, Buffer, Op, ThreadPool

PANEL_WIDTH: int

class Storage(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    rotated8 = 3

class FactorLayout:
    def __init__(self, half: bool, span: int, has_multiplier: bool) -> None: ...

class MatrixLayout:
    @overload
    def __init__(self, outputs: int, inputs: int, storage: Storage, /) -> None: ...
    @overload
    def __init__(
        self,
        outputs: int,
        inputs: int,
        bits: int,
        zero: int,
        group_size: int,
        scale: FactorLayout,
        offset: FactorLayout | None,
    ) -> None: ...
    @property
    def storage(self) -> Storage: ...
    def bytes(self) -> int: ...
    def same_input_form(self, other: MatrixLayout, /) -> bool: ...

class Matrix:
    def __init__(self, layout: MatrixLayout, arena: Arena, /) -> None: ...
    def scales(self) -> list[float]: ...
    def write_floats(self, first: int, values: NDArray[Any], /) -> None: ...
    def write_codes(self, first: int, codes: NDArray[np.uint8], /) -> None: ...
    def write_factor(
        self, is_offset: bool, first: int, base: NDArray[Any], multipliers: NDArray[np.int8] | None
    ) -> None: ...

class LinearInput:
    def __init__(
        self,
        source: Buffer,
        gate: Buffer | None = None,
        norm_weight: Sequence[float] = (),
        norm_eps: float = 0.0,
        order: Sequence[int] = (),
    ) -> None: ...

class Projection:
    def __init__(
        self, matrix: Matrix, output: Buffer, bias: Sequence[float] = (), accumulate: bool = False
    ) -> None: ...

class Linear(Op):
    def __init__(self, input: LinearInput, projections: Sequence[Projection], /) -> None: ...
    def apply(self, pool: ThreadPool, first: int, rows: int, /) -> None: ...

class Embed(Op):
    def __init__(self, table: Matrix, output: Buffer, /) -> None: ...
