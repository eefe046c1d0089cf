import enum
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cpu.kernels.runtime import Arena, Batch, Buffer, Op, ThreadPool

PANEL_WIDTH: int

class Storage(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    rotated8 = 3
    codes8 = 4
    codes4 = 5

class Multiplier(enum.Enum):
    none = 0
    int8 = 1
    e8m0 = 2
    e4m3 = 3

class FactorLayout:
    def __init__(self, half: bool, span: int, multiplier: Multiplier) -> None: ...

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
    @overload
    def __init__(
        self, outputs: int, inputs: int, table: Sequence[int], group_size: int, scale: FactorLayout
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

class ActivationKind(enum.Enum):
    silu = 0
    gelu = 1
    gelu_tanh = 2
    relu = 3
    sigmoid = 4
    tanh = 5
    clamped_gate = 6

class Activation:
    def __init__(self, kind: ActivationKind, limit: float = 0.0, slope: float = 0.0) -> None: ...

class Norm:
    def __init__(self, weight: Sequence[float], bias: Sequence[float], eps: float, /) -> None: ...

class RowSource:
    def __init__(
        self, buffer: Buffer, gate: Buffer | None = None, activation: Activation | None = None, norm: Norm | None = None
    ) -> None: ...

class RowSink:
    def __init__(self, buffer: Buffer, scale: float = 1.0, adds: bool = False) -> None: ...

class Embed(Op):
    def __init__(
        self,
        table: Matrix,
        output: Buffer,
        gain: float = 1.0,
        positions: Buffer | None = None,
        segments: Buffer | None = None,
    ) -> None: ...
    def check(self, batch: Batch, /) -> None: ...

class Transfer(Op):
    def __init__(self, source: RowSource, sink: RowSink, /) -> None: ...
    def apply(self, pool: ThreadPool, first: int, rows: int, /) -> None: ...

class SplitSlices(Op):
    def __init__(self, normed: Buffer, norm: Norm, added: Buffer, outputs: Sequence[Buffer], /) -> None: ...

class Projection:
    def __init__(self, matrix: Matrix, sink: RowSink, bias: Sequence[float] = ()) -> None: ...

class Projections:
    def __init__(
        self, projections: Sequence[Projection], order: Sequence[int] = (), gains: Sequence[float] = ()
    ) -> None: ...

class LinearOp(Op): ...

class FusedMlp(Op):
    def __init__(self, up: LinearOp, down: LinearOp, /) -> None: ...
    @staticmethod
    def fits(up: LinearOp, down: LinearOp, /) -> bool: ...

class Linear(LinearOp):
    def __init__(self, source: RowSource, projections: Projections, /) -> None: ...
    def apply(self, pool: ThreadPool, first: int, rows: int, /) -> None: ...

class Routes:
    def __init__(self, groups: int, choices_per_row: int, max_rows: int, /) -> None: ...
    @property
    def max_slots(self) -> int: ...

class RoutingRule:
    def __init__(
        self, is_softmax: bool, choice_bias: Sequence[float], normalizes: bool, gains: Sequence[float]
    ) -> None: ...

class ChooseExperts(Op):
    def __init__(self, logits: Buffer, rule: RoutingRule, routes: Routes, /) -> None: ...

class GatheredLinear(LinearOp):
    def __init__(
        self, routes: Routes, source: RowSource, is_sorted: bool, groups: Sequence[Projections | None], /
    ) -> None: ...

class SumRouted(Op):
    def __init__(self, routes: Routes, sorted: Buffer, sink: RowSink, /) -> None: ...

class ThinMatrix:
    def __init__(self, values: NDArray[np.float16], arena: Arena, /) -> None: ...
    @staticmethod
    def bytes(outputs: int, inputs: int, /) -> int: ...

class UpProjection:
    def __init__(self, sink: int, matrix: ThinMatrix, gain: float, /) -> None: ...

class LowRank:
    def __init__(self, down: ThinMatrix, ups: Sequence[UpProjection], /) -> None: ...

class AddLowRank(Op):
    def __init__(self, source: RowSource, sinks: Sequence[RowSink], places: int, /) -> None: ...
    def set(self, place: int, matrices: LowRank | None) -> None: ...
