"""What GPTQ, AWQ and compressed-tensors share: `weight = scale * (code - zero point)`, in groups of inputs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.tensor import StoredTensor
from headrace.checkpoints.weights import Factor, FactorForm, QuantizedForm, QuantizedRows, to_float32

Bits = Literal[4, 8]
Codes = NDArray[np.uint8]


class PackedMatrix(ABC):
    """A subclass says where its format keeps codes, scales and zero points. Each comes back as [rows, ...]."""

    def __init__(
        self,
        shape: tuple[int, int],
        bits: Bits,
        group_size: int,
        scales: StoredTensor,
        symmetric: bool,
        group_index: StoredTensor | None = None,
    ) -> None:
        self.shape = shape
        self.form = packed_form(bits, group_size, symmetric, "float16" if scales.dtype == "float16" else "float32")
        self._group_index = _scattered_groups(group_index, shape[1], group_size) if group_index else None

    def group_index(self) -> NDArray[np.int32] | None:
        return self._group_index

    def read(self, start: int, stop: int) -> QuantizedRows:
        scales = self._read_scales(start, stop)
        if self.form.scale.dtype == "float32":
            scales = to_float32(scales)
        offset = None
        if self.form.offset:
            distance = self._read_zeros(start, stop) - np.uint8(self.form.zero)  # wraps, to be read as signed
            offset = Factor(scales, np.ascontiguousarray(distance).view(np.int8))
        return QuantizedRows(self._read_codes(start, stop), Factor(scales), offset)

    @abstractmethod
    def _read_codes(self, start: int, stop: int) -> Codes: ...

    @abstractmethod
    def _read_scales(self, start: int, stop: int) -> NDArray[Any]: ...

    @abstractmethod
    def _read_zeros(self, start: int, stop: int) -> Codes: ...


def packed_form(
    bits: Bits, group_size: int, symmetric: bool, scale_type: Literal["float16", "float32"] = "float16"
) -> QuantizedForm:
    offset = None if symmetric else FactorForm(scale_type, has_multiplier=True)
    return QuantizedForm(bits, 1 << (bits - 1), group_size, FactorForm(scale_type), offset)


def whole_group_size(named: int, inputs: int) -> int:
    """In the settings, a group size below 1 means the whole row."""
    return min(named, inputs) if named > 0 else inputs


def unpack_words(words: NDArray[Any], bits: Bits) -> Codes:
    """Spreads the fields of each int32 along the last axis, lowest first."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return packed
    pairs = np.multiply(packed, 16, dtype=np.uint16)
    pairs |= packed
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def every_field(value: int, bits: Bits) -> np.uint32:
    return np.uint32(0xFFFFFFFF // ((1 << bits) - 1) * value)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def infer_bits(packed: StoredTensor, axis: int, codes: int) -> Bits:
    """Settings can give each layer its own width, by rules that differ among tools. The shapes are certain."""
    return 8 if packed.shape[axis : axis + 1] == (ceil_div(codes, 4),) else 4


def infer_group_size(scales: StoredTensor, axis: int, inputs: int, named: Iterable[int]) -> int:
    """Of the sizes `named` in the settings, the one that fits this layer."""
    sizes = [whole_group_size(size, inputs) for size in named]
    return next((size for size in sizes if scales.shape[axis : axis + 1] == (ceil_div(inputs, size),)), sizes[0])


def _scattered_groups(tensor: StoredTensor, inputs: int, group_size: int) -> NDArray[np.int32] | None:
    index = tensor.expect((inputs,), ("int32",)).read()
    in_order = np.arange(inputs) // group_size
    if np.array_equal(index, in_order) or index.max() <= 0:  # some exports leave an unused index at 0 or -1
        return None
    if not np.array_equal(np.sort(index), in_order):
        raise tensor.error(f"does not put the inputs in groups of {group_size}")
    return index
