"""FP8, MXFP4 and NVFP4. The tools name their tensors differently, but the types and shapes say which format it is."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.float4 import Float4, float4_form, float4_rows
from headrace.checkpoints.safetensors.packed import ceil_div, unpack_words
from headrace.checkpoints.tensor import FLOAT_TYPES, StoredTensor, Tensors
from headrace.checkpoints.weights import (
    FloatRows,
    FloatType,
    Matrix,
    QuantizedRows,
    float8_values,
    multiplier_values,
    to_float32,
)

_Size = Annotated[int, msgspec.Meta(ge=1)]
Tile = tuple[_Size, _Size]  # the outputs and inputs that share a scale

_EXPONENT_TYPES = ("uint8", "e8m0")
_LARGEST_SCALE_BYTE = {"MXFP4": 0xFE, "NVFP4": 0x7E}  # above them lie NaN and negative numbers


def small_float_matrix(
    tensors: Tensors, layer: str, shape: tuple[int, int], named_tiles: Iterable[Tile] = ()
) -> Matrix | None:
    """None if the layer is stored in some other way."""
    codes = tensors.get(f"{layer}.weight_packed") or tensors[f"{layer}.weight"]
    if codes.dtype not in ("float8", "uint8"):
        return None
    scales = tensors.get(f"{layer}.weight_scale_inv") or tensors[f"{layer}.weight_scale"]  # both multiply
    if codes.dtype == "float8":
        return _Float8Matrix(codes, scales, shape, named_tiles)
    if scales.dtype in _EXPONENT_TYPES:
        return _Float4Matrix("MXFP4", codes, scales, shape, gain=1.0)
    if f"{layer}.weight_global_scale" in tensors:  # compressed-tensors
        gain = 1 / _positive_number(tensors[f"{layer}.weight_global_scale"])
    else:
        gain = _positive_number(tensors[f"{layer}.weight_scale_2"])
    return _Float4Matrix("NVFP4", codes, scales, shape, gain)


class _Float8Matrix:
    """One scale for the whole matrix, or for each row, is a case of one for each tile."""

    form: FloatType = "float8"

    def __init__(
        self, codes: StoredTensor, scales: StoredTensor, shape: tuple[int, int], named_tiles: Iterable[Tile]
    ) -> None:
        self.shape = shape
        self._codes = codes.expect(shape, ("float8",))
        self._scales = _as_grid(scales.expect(scales.shape, (*FLOAT_TYPES, *_EXPONENT_TYPES)))
        self._tile = _infer_tile(self._scales, shape, named_tiles)

    def group_index(self) -> None:
        return None

    def read(self, start: int, stop: int) -> FloatRows:
        height, width = self._tile
        first = start // height
        scales = self._read_scales(first, ceil_div(stop, height))
        scales = scales[np.arange(start, stop) // height - first]
        rows = float8_values(self._codes.read_rows(start, stop))
        rows *= scales.repeat(width, axis=1)[:, : self.shape[1]]
        return rows

    def _read_scales(self, start: int, stop: int) -> NDArray[np.float32]:
        stored = self._scales.read_rows(start, stop)
        if self._scales.dtype in _EXPONENT_TYPES:
            return multiplier_values(stored, "e8m0")
        return to_float32(stored)


class _Float4Matrix:
    """Each byte holds two neighbouring inputs, the first in its low half."""

    def __init__(
        self, kind: Float4, codes: StoredTensor, scales: StoredTensor, shape: tuple[int, int], gain: float
    ) -> None:
        outputs, inputs = shape
        self.shape = shape
        self.form = float4_form(kind, inputs)
        if inputs % self.form.group_size:
            raise codes.error(f"has rows of {inputs}, which are not whole {kind} groups")
        scale_types = _EXPONENT_TYPES if kind == "MXFP4" else ("float8",)
        self._codes = codes.expect((outputs, inputs // 2), ("uint8",))
        self._scales = scales.expect((outputs, inputs // self.form.group_size), scale_types)
        self._kind = kind
        self._gain = gain

    def group_index(self) -> None:
        return None

    def read(self, start: int, stop: int) -> QuantizedRows:
        scale_bytes = self._scales.read_rows(start, stop)
        if scale_bytes.max() > _LARGEST_SCALE_BYTE[self._kind]:
            raise self._scales.error("has a scale that is negative or not a number")
        return float4_rows(unpack_words(self._codes.read_rows(start, stop), 4), scale_bytes, self._gain)


def _positive_number(tensor: StoredTensor) -> float:
    if math.prod(tensor.shape) != 1:
        raise tensor.error(f"has shape {list(tensor.shape)}, but should be one number")
    number = float(tensor.expect(tensor.shape).read_float32().item())
    if not 0 < number < math.inf:
        raise tensor.error(f"is {number}, but should be a positive number")
    return number


def _as_grid(scales: StoredTensor) -> StoredTensor:
    """[tiles down, tiles across]."""
    shape = scales.shape
    if len(shape) < 2:
        return replace(scales, shape=(math.prod(shape), 1))
    if len(shape) == 4 and shape[1] == shape[3] == 1:  # ModelOpt keeps the axes that ran through a tile
        return replace(scales, shape=(shape[0], shape[2]))
    return scales


def _infer_tile(scales: StoredTensor, shape: tuple[int, int], named_tiles: Iterable[Tile]) -> Tile:
    """A tile that the settings name may overhang the matrix. Any other must divide it."""
    outputs, inputs = shape
    for height, width in named_tiles:
        if scales.shape == (ceil_div(outputs, height), ceil_div(inputs, width)):
            return min(height, outputs), min(width, inputs)
    if len(scales.shape) != 2 or 0 in scales.shape or outputs % scales.shape[0] or inputs % scales.shape[1]:
        raise scales.error(f"has shape {list(scales.shape)}, which does not tile a matrix of {list(shape)}")
    return outputs // scales.shape[0], inputs // scales.shape[1]
