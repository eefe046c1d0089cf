# The interface of csrc/bindings.cpp; the headers beside it say what each class does.

import enum
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

PAGE_SIZE: int
PANEL_WIDTH: int

def supported_instruction_sets() -> list[str]: ...
def select(name: str | None = None) -> str:
    """Switch to `name`, else to HEADRACE_ISA, else to the fastest. Objects of different builds do not mix."""

class ThreadPool:
    def __init__(self, threads: int, /) -> None: ...

class Arena:
    def __init__(self, size: int, /) -> None: ...

class Buffer:
    def __init__(self, rows: int, width: int, /) -> None: ...
    def array(self) -> NDArray[np.float32]: ...

class Batch:
    def add(self, tokens: Sequence[int], start: int, pages: Sequence[int], kept: int, /) -> None: ...

class Op: ...

class KeepRows(Op):
    def __init__(self, buffers: Sequence[Buffer], /) -> None: ...

class Program:
    def __init__(self, ops: Sequence[Op], /) -> None: ...
    def run(self, pool: ThreadPool, batch: Batch, /) -> None: ...
    def seconds(self) -> list[float]: ...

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

class KvCache:
    def __init__(self, pages: int, layers: int, heads: int, head_size: int, /) -> None: ...
    @staticmethod
    def page_bytes(layers: int, heads: int, head_size: int, /) -> int: ...
    def touch(self, pool: ThreadPool, count: int, /) -> None: ...
    def copy_pages(self, pool: ThreadPool, copies: Sequence[tuple[int, int]], /) -> None: ...

class RopeAngles(Op):
    def __init__(self, frequencies: Sequence[float], gain: float, output: Buffer, /) -> None: ...

class RotaryHeads:
    def __init__(
        self, source: Buffer, angles: Buffer, norm_weight: Sequence[float] = (), norm_eps: float = 0.0
    ) -> None: ...

class StoreKv(Op):
    def __init__(self, cache: KvCache, layer: int, keys: RotaryHeads, values: Buffer, /) -> None: ...

class Attend(Op):
    def __init__(self, cache: KvCache, layer: int, queries: RotaryHeads, output: Buffer, window: int, /) -> None: ...

class Draw:
    given: int | None
    logprobs: int | None
    candidates: Sequence[int]
    bias: Sequence[tuple[int, float]]
    history: Sequence[int]
    prompt_length: int
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    banned: Sequence[int]
    temperature: float
    min_p: float
    top_k: int
    top_p: float
    seed: int
    position: int
    def allow(self, bits: bytes, /) -> None: ...

class Drawn:
    token: int
    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]

def sample(pool: ThreadPool, logits: Buffer, vocabulary: int, draws: Sequence[Draw], /) -> list[Drawn]: ...
