"""compressed-tensors: codes are [outputs, inputs], as int8 or packed along inputs; scales are [outputs, groups].

Its small floats are laid out as the other tools' are.
Only weights are read. The back end rounds activations and the KV cache in its own way, whatever the settings name.
"""

from dataclasses import replace
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.float4 import GROUP_SIZES, float4_form
from headrace.checkpoints.safetensors.packed import (
    Bits,
    Codes,
    PackedMatrix,
    ceil_div,
    infer_bits,
    infer_group_size,
    packed_form,
    unpack_words,
    whole_group_size,
)
from headrace.checkpoints.safetensors.small_floats import Tile, small_float_matrix
from headrace.checkpoints.tensor import StoredTensor, Tensors
from headrace.checkpoints.weights import FloatType, Matrix, QuantizedForm


class _Weights(msgspec.Struct):
    num_bits: Bits = 8
    type: Literal["int", "float"] = "int"
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: int | None = None
    block_structure: Tile | None = None
    symmetric: bool = True

    def __post_init__(self) -> None:
        if self.type == "float" and not self.symmetric:
            raise ValueError("floats with zero points are not supported")
        if self.type == "int" and self.strategy in ("tensor_group", "block"):
            raise ValueError(f"integers with the strategy {self.strategy!r} are not supported")

    def form(self, inputs: int) -> FloatType | QuantizedForm:
        if self.type == "int":
            return packed_form(self.num_bits, whole_group_size(self.group_size or -1, inputs), self.symmetric)
        if self.num_bits == 8:
            return "float8"
        return float4_form("MXFP4" if self.group_size == GROUP_SIZES["MXFP4"] else "NVFP4", inputs)

    @property
    def tile(self) -> Tile | None:
        return (1, self.group_size) if self.group_size and self.group_size > 0 else self.block_structure


class _Group(msgspec.Struct):
    weights: _Weights | None = None


class CompressedTensors(msgspec.Struct):
    """The checkpoint's `quantization_config`."""

    format: Literal[
        "pack-quantized",
        "int-quantized",
        "naive-quantized",
        "float-quantized",
        "nvfp4-pack-quantized",
        "mxfp4-pack-quantized",
        "mxfp8-quantized",
        "mixed-precision",
    ]
    config_groups: dict[str, _Group]
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.transform_config:
            raise ValueError("rotated weights (`transform_config`) are not supported")
        if (self.sparsity_config or {}).get("format", "dense") != "dense":
            raise ValueError("sparse storage (`sparsity_config`) is not supported")

    @property
    def schemes(self) -> list[_Weights]:
        return [group.weights for group in self.config_groups.values() if group.weights]

    def stated_form(self, layer: str, inputs: int) -> FloatType | QuantizedForm:
        """That of the scheme with the fewest bits."""
        return min(self.schemes, key=lambda scheme: scheme.num_bits, default=_Weights()).form(inputs)

    def matrix(self, tensors: Tensors, layer: str, shape: tuple[int, int]) -> Matrix | None:
        codes = tensors.get(f"{layer}.weight_packed") or tensors[f"{layer}.weight"]
        integers = [scheme for scheme in self.schemes if scheme.type == "int"]
        if integers and codes.dtype in ("int8", "int32"):
            return _CompressedMatrix(integers, tensors, layer, shape)
        tiles = [scheme.tile for scheme in self.schemes if scheme.type == "float" and scheme.tile]
        return small_float_matrix(tensors, layer, shape, tiles)


class _CompressedMatrix(PackedMatrix):
    def __init__(self, schemes: list[_Weights], tensors: Tensors, layer: str, shape: tuple[int, int]) -> None:
        outputs, inputs = shape
        bits: Bits = 8
        packed = tensors.get(f"{layer}.weight_packed")
        if packed:
            bits = infer_bits(packed, 1, inputs)
            self._codes = packed.expect((outputs, ceil_div(inputs, 32 // bits)), ("int32",))
        else:
            self._codes = tensors[f"{layer}.weight"].expect(shape, ("int8",))

        self._scales = tensors[f"{layer}.weight_scale"]
        group_size = infer_group_size(self._scales, 1, inputs, [scheme.group_size or -1 for scheme in schemes])
        groups = ceil_div(inputs, group_size)
        per_tensor = groups == 1 and self._scales.shape in ((), (1,))
        self._scales.expect(self._scales.shape if per_tensor else (outputs, groups))

        name = f"{layer}.weight_zero_point"
        symmetries = {scheme.symmetric for scheme in schemes}
        symmetric = symmetries == {True} or (True in symmetries and name not in tensors)
        if not symmetric:
            self._zeros = tensors[name]
            if packed and self._zeros.dtype == "int32":
                self._zeros.expect((ceil_div(outputs, 32 // bits), groups), ("int32",))
            else:
                self._zeros.expect(self._scales.shape, ("int8",))
        super().__init__(shape, bits, group_size, self._scales, symmetric, tensors.get(f"{layer}.weight_g_idx"))

    def _read_codes(self, start: int, stop: int) -> Codes:
        stored = self._codes.read_rows(start, stop)
        if self._codes.dtype == "int8":
            return self._unsigned(stored)
        return np.ascontiguousarray(unpack_words(stored, self.form.bits)[:, : self.shape[1]])

    def _read_scales(self, start: int, stop: int) -> NDArray[Any]:
        return _read_factor(self._scales, start, stop)

    def _read_zeros(self, start: int, stop: int) -> Codes:
        if self._zeros.dtype == "int8":
            return self._unsigned(_read_factor(self._zeros, start, stop))
        fields = 32 // self.form.bits
        words = self._zeros.read_rows(start // fields, ceil_div(stop, fields))
        return unpack_words(words.T, self.form.bits).T[start % fields :][: stop - start]

    def _unsigned(self, values: NDArray[np.int8]) -> Codes:
        return values.view(np.uint8) + np.uint8(self.form.zero)


def _read_factor(tensor: StoredTensor, start: int, stop: int) -> NDArray[Any]:
    if len(tensor.shape) == 2:
        return tensor.read_rows(start, stop)
    return np.tile(replace(tensor, shape=(1,)).read(), (stop - start, 1))  # one for the whole matrix
