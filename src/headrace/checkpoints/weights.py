"""The one form in which every checkpoint format hands over its weights.

A matrix is [outputs, inputs]. It is read in runs of rows, so that loading never holds a whole tensor twice.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

# The rows of a "float8" matrix come as float32, already multiplied by their scales.
FloatType = Literal["float32", "float16", "bfloat16", "float8"]

# What the byte of a multiplier stands for: a whole number, 2 ** (byte - 127), or a float8 that is never negative.
MultiplierType = Literal["int8", "e8m0", "e4m3"]


@dataclass(frozen=True)
class FactorForm:
    """How a number for each (row, group) is stored: `base[row, group // span] * multiplier[row, group]`."""

    dtype: Literal["float32", "float16"]
    span: int = 1
    has_multiplier: bool = False
    multiplier_type: MultiplierType = "int8"


@dataclass(frozen=True)
class QuantizedForm:
    """`weight[row, k] = scale[row, g] * values[code[row, k]] - offset[row, g]`, where g is the group of input k."""

    bits: Literal[4, 8]
    zero: int
    group_size: int  # g = k // group_size, unless the matrix has a `group_index`; the last group may be short
    scale: FactorForm
    offset: FactorForm | None = None
    table: tuple[int, ...] | None = None  # 16 values from -127 to 127; only with 4 bits, a `zero` of 0 and no offset
    stored_bits: int | None = field(default=None, compare=False)  # if the file's codes have fewer than `bits`

    @property
    def values(self) -> NDArray[np.int16]:
        """What each code stands for."""
        if self.table:
            return np.array(self.table, np.int16)
        return np.arange(1 << self.bits, dtype=np.int16) - np.int16(self.zero)


@dataclass(frozen=True)
class Factor:
    base: NDArray[np.floating[Any]]  # [rows, ceil(groups / span)]
    multiplier: NDArray[np.int8] | None = None  # [rows, groups]; see `multiplier_values`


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


def row_type(form: FloatType) -> FloatType:
    """The type in which `read` gives a float matrix's rows."""
    return "float32" if form == "float8" else form


def multiplier_values(multipliers: NDArray[np.int8], kind: MultiplierType) -> NDArray[np.float32]:
    if kind == "e8m0":
        return np.left_shift(multipliers.view(np.uint8), 23, dtype=np.uint32).view(np.float32)  # 2 ** -127 becomes 0
    if kind == "e4m3":
        return float8_values(multipliers.view(np.uint8))
    return multipliers.astype(np.float32)


def float8_values(codes: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Of E4M3, which has a sign, 4 bits of exponent and 3 of mantissa."""
    return _E4M3.take(codes)


def _e4m3_table() -> NDArray[np.float32]:
    magnitudes = (np.arange(128, dtype=np.uint16) << 7).view(np.float16).astype(np.float32) * np.float32(256)
    magnitudes[127] = np.nan
    return np.concatenate([magnitudes, -magnitudes])


_E4M3 = _e4m3_table()


def storage_text(form: FloatType | QuantizedForm, held_as: str = "") -> str:
    """For the start-up line. `held_as` is the type in which a back end holds a float matrix."""
    if not isinstance(form, QuantizedForm):
        return f"{held_as} (widened from float8)" if form == "float8" else held_as
    if form.stored_bits:
        return f"{form.bits}-bit (widened from {form.stored_bits}-bit)"
    return f"{form.bits}-bit as stored"
