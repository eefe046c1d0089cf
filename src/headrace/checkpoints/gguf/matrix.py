"""A matrix in a GGUF file."""

from dataclasses import replace
from typing import cast

from headrace.checkpoints.gguf.blocks import BLOCK_TYPES
from headrace.checkpoints.tensor import FLOAT_TYPES, StoredTensor
from headrace.checkpoints.weights import FloatRows, FloatType, QuantizedRows

_TYPES = (*FLOAT_TYPES, *BLOCK_TYPES)


class GgufMatrix:
    def __init__(self, tensor: StoredTensor, shape: tuple[int, int]) -> None:
        tensor.expect(shape, _TYPES)
        blocks = BLOCK_TYPES.get(tensor.dtype)
        if blocks:
            if shape[1] % blocks.weights:
                raise tensor.error(f"has rows of {shape[1]}, which are not whole {tensor.dtype} blocks")
            row_bytes = shape[1] // blocks.weights * blocks.layout.itemsize
            tensor = replace(tensor, dtype="uint8", shape=(shape[0], row_bytes))
        self.stored = tensor
        self._blocks = blocks
        self.shape = shape
        self.form = blocks.form_of_rows(shape[1]) if blocks else cast(FloatType, tensor.dtype)

    def group_index(self) -> None:
        return None

    def read(self, start: int, stop: int) -> FloatRows | QuantizedRows:
        rows = self.stored.read_rows(start, stop)
        return self._blocks.unpack(rows.view(self._blocks.layout)) if self._blocks else rows


def expert_matrices(tensor: StoredTensor, count: int, shape: tuple[int, int]) -> list[GgufMatrix]:
    """Of a tensor of [count, outputs, inputs]."""
    tensor.expect((count, *shape), _TYPES)
    size = GgufMatrix(replace(tensor, shape=shape), shape).stored.size_bytes
    experts = [replace(tensor, offset=tensor.offset + index * size, shape=shape) for index in range(count)]
    return [GgufMatrix(expert, shape) for expert in experts]
