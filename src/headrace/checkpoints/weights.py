"""The one form in which every checkpoint format hands over its weights.

A matrix is [outputs, inputs]. It is read in runs of rows, so that loading never holds a whole tensor twice.
"""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

FloatType = Literal["float32", "float16", "bfloat16"]


@dataclass(frozen=True)
class FactorForm:
    """How a number for each (row, group) is stored: `base[row, group // span] * multiplier[row, group]`."""

    dtype: Literal["float32", "float16"]
    span: int = 1
    has_multiplier: bool = False


@dataclass(frozen=True)
class QuantizedForm:
    """`weight[row, k] = scale[row, g] * (code[row, k] - zero) - offset[row, g]`, where g is the group of input k."""

    bits: Literal[4, 8]  # codes of 5 or 6 bits count as 8
    zero: int
    group_size: int  # g = k // group_size, unless the matrix has a `group_index`; the last group may be short
    scale: FactorForm
    offset: FactorForm | None = None


@dataclass(frozen=True)
class Factor:
    base: NDArray[np.floating[Any]]  # [rows, ceil(groups / span)]
    multiplier: NDArray[np.int8] | None = None  # [rows, groups]


@dataclass(frozen=True)
class QuantizedRows:
    codes: NDArray[np.uint8]  # [rows, inputs], one code a byte, inputs in the model's own order
    scale: Factor
    offset: Factor | None = None


FloatRows = NDArray[Any]  # [rows, inputs] of float32 or float16; bfloat16 comes as its bits, in uint16


class Matrix(Protocol):
    """A matrix that is still on disk."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def form(self) -> FloatType | QuantizedForm: ...

    def group_index(self) -> NDArray[np.int32] | None:
        """The group of each input, where groups are not runs of `group_size`."""

    def read(self, start: int, stop: int) -> FloatRows | QuantizedRows:
        """Rows `start` to `stop`. Safe to call from several threads; keeps no memory once the result is dropped."""


def to_float32(rows: FloatRows) -> NDArray[np.float32]:
    if rows.dtype == np.uint16:
        return np.left_shift(rows, 16, dtype=np.uint32).view(np.float32)
    return rows.astype(np.float32, copy=False)
