"""GPTQ: codes are [inputs / codes in a word, outputs], scales [groups, outputs], zero points packed along outputs."""

from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.safetensors.packed import (
    Bits,
    Codes,
    PackedMatrix,
    ceil_div,
    every_field,
    infer_bits,
    infer_group_size,
    packed_form,
    unpack_words,
    whole_group_size,
)
from headrace.checkpoints.tensor import Tensors
from headrace.checkpoints.weights import Matrix, QuantizedForm

_Format = Literal["gptq", "gptq_v2"]


class _Override(msgspec.Struct):
    group_size: int | None = None


class Gptq(msgspec.Struct):
    """The checkpoint's `quantization_config`."""

    bits: Bits
    group_size: int = -1
    sym: bool = False
    checkpoint_format: _Format | None = None
    format: _Format | None = None
    is_marlin_format: bool = False
    dynamic: dict[str, _Override] | None = None
    adapter: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.is_marlin_format:
            raise ValueError("weights in Marlin's layout are not supported")
        if self.adapter:
            raise ValueError("a low-rank `adapter` is not supported")

    def stated_form(self, layer: str, inputs: int) -> QuantizedForm:
        """Of a layer with no settings of its own. Where some have, it takes the fewest bits that they can."""
        return packed_form(4 if self.dynamic else self.bits, whole_group_size(self.group_size, inputs), self.sym)

    def matrix(self, tensors: Tensors, layer: str, shape: tuple[int, int]) -> Matrix | None:
        return _GptqMatrix(self, tensors, layer, shape) if f"{layer}.qweight" in tensors else None


class _GptqMatrix(PackedMatrix):
    def __init__(self, config: Gptq, tensors: Tensors, layer: str, shape: tuple[int, int]) -> None:
        outputs, inputs = shape
        self._codes = tensors[f"{layer}.qweight"]
        self._scales = tensors[f"{layer}.scales"]
        self._zeros = tensors[f"{layer}.qzeros"]
        overrides = [override.group_size for override in (config.dynamic or {}).values() if override.group_size]
        group_size = infer_group_size(self._scales, 0, inputs, [config.group_size, *overrides])
        bits = infer_bits(self._codes, 0, inputs)
        groups = ceil_div(inputs, group_size)
        self._codes.expect((ceil_div(inputs, 32 // bits), outputs), ("int32",))
        self._zeros.expect((groups, ceil_div(outputs, 32 // bits)), ("int32",))
        self._scales.expect((groups, outputs))

        # Version 1 stores each zero point less one. Adding to whole words also undoes GPTQModel's borrows.
        # AutoGPTQ instead overwrites the neighbours of a zero point of 0, and no reader can restore those.
        self._zero_bias = every_field(0 if "gptq_v2" in (config.checkpoint_format, config.format) else 1, bits)
        zeros = self._zeros.read().view(np.uint32) + self._zero_bias
        symmetric = bool((zeros == every_field(1 << (bits - 1), bits)).all())
        if config.sym and not config.dynamic and not symmetric:
            raise self._zeros.error("is not symmetric, so `sym` or `checkpoint_format` in the settings is wrong")
        super().__init__(shape, bits, group_size, self._scales, symmetric, tensors.get(f"{layer}.g_idx"))

    def _read_codes(self, start: int, stop: int) -> Codes:
        codes = unpack_words(self._codes.read_columns(start, stop), self.form.bits)
        return np.ascontiguousarray(codes[:, : self.shape[1]])

    def _read_scales(self, start: int, stop: int) -> NDArray[Any]:
        return self._scales.read_columns(start, stop)

    def _read_zeros(self, start: int, stop: int) -> Codes:
        fields = 32 // self.form.bits
        words = self._zeros.read_columns(start // fields, ceil_div(stop, fields)).view(np.uint32) + self._zero_bias
        return unpack_words(words.T, self.form.bits).T[start % fields :][: stop - start]
