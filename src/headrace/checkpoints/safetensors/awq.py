"""AWQ's GEMM layout: codes are [inputs, outputs / 8], zero points [groups, outputs / 8], scales [groups, outputs]."""

from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.safetensors.packed import (
    Codes,
    PackedMatrix,
    ceil_div,
    infer_group_size,
    packed_form,
    whole_group_size,
)
from headrace.checkpoints.tensor import StoredTensor, Tensors
from headrace.checkpoints.weights import Matrix, QuantizedForm

_FIELD_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)


class Awq(msgspec.Struct):
    """The checkpoint's `quantization_config`. `w_bit` and `q_group_size` are older spellings."""

    bits: Literal[4] = 4
    w_bit: Literal[4] = 4
    group_size: int = 128
    q_group_size: int | None = None
    version: Literal["gemm", "GEMM"] | None = None
    format: Literal["gemm", "GEMM"] | None = None

    def stated_form(self, layer: str, inputs: int) -> QuantizedForm:
        return packed_form(4, whole_group_size(self.q_group_size or self.group_size, inputs), symmetric=False)

    def matrix(self, tensors: Tensors, layer: str, shape: tuple[int, int]) -> Matrix | None:
        return _AwqMatrix(self, tensors, layer, shape) if f"{layer}.qweight" in tensors else None


class _AwqMatrix(PackedMatrix):
    def __init__(self, config: Awq, tensors: Tensors, layer: str, shape: tuple[int, int]) -> None:
        outputs, inputs = shape
        self._scales = tensors[f"{layer}.scales"]
        group_size = infer_group_size(self._scales, 0, inputs, [config.q_group_size or config.group_size])
        groups = ceil_div(inputs, group_size)
        words = ceil_div(outputs, 8)
        self._codes = tensors[f"{layer}.qweight"].expect((inputs, words), ("int32",))
        self._zeros = tensors[f"{layer}.qzeros"].expect((groups, words), ("int32",))
        super().__init__(shape, 4, group_size, self._scales.expect((groups, outputs)), symmetric=False)

    def _read_codes(self, start: int, stop: int) -> Codes:
        return _read_outputs(self._codes, start, stop)

    def _read_scales(self, start: int, stop: int) -> NDArray[Any]:
        return self._scales.read_columns(start, stop)

    def _read_zeros(self, start: int, stop: int) -> Codes:
        return _read_outputs(self._zeros, start, stop)


def _read_outputs(packed: StoredTensor, start: int, stop: int) -> Codes:
    words = packed.read_columns(start // 8, ceil_div(stop, 8))
    codes = np.empty((len(words), 8, words.shape[1]), np.uint8)
    for output, field in enumerate(_FIELD_OF_OUTPUT):
        codes[:, output] = words >> 4 * field
    codes &= 0x0F
    return codes.reshape(-1, words.shape[1])[start % 8 :][: stop - start]
