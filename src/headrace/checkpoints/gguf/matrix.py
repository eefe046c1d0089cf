"""A matrix in a GGUF file."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.gguf.blocks import BLOCK_TYPES
from headrace.checkpoints.tensor import FLOAT_TYPES, StoredTensor
from headrace.checkpoints.weights import FloatRows, FloatType, QuantizedRows

_TYPES = (*FLOAT_TYPES, *BLOCK_TYPES)


class GgufMatrix:
    def __init__(self, tensor: StoredTensor, shape: tuple[int, int], rotary_heads: int | None = None) -> None:
        """`rotary_heads` is the number of heads in a matrix whose rows need `split_rotary_pairs`."""
        tensor.expect(shape, _TYPES)
        blocks = BLOCK_TYPES.get(tensor.dtype)
        if blocks:
            if shape[1] % blocks.weights:
                raise tensor.error(f"has rows of {shape[1]}, which are not whole {tensor.dtype} blocks")
            row_bytes = shape[1] // blocks.weights * blocks.layout.itemsize
            tensor = replace(tensor, dtype="uint8", shape=(shape[0], row_bytes))
        self.stored = tensor
        self._blocks = blocks
        self._head_size = shape[0] // rotary_heads if rotary_heads else None
        self.shape = shape
        self.form = blocks.form_of_rows(shape[1]) if blocks else cast(FloatType, tensor.dtype)

    def group_index(self) -> None:
        return None

    def read(self, start: int, stop: int) -> FloatRows | QuantizedRows:
        size = self._head_size
        if size:  # rows are reordered within a head, so whole heads are read
            first = start - start % size
            last = stop + -stop % size
            rows = split_rotary_pairs(self.stored.read_rows(first, last), size)[start - first : stop - first]
        else:
            rows = self.stored.read_rows(start, stop)
        return self._blocks.unpack(rows.view(self._blocks.layout)) if self._blocks else rows


def expert_matrices(tensor: StoredTensor, count: int, shape: tuple[int, int]) -> list[GgufMatrix]:
    """Of a tensor of [count, outputs, inputs]."""
    tensor.expect((count, *shape), _TYPES)
    size = GgufMatrix(replace(tensor, shape=shape), shape).stored.size_bytes
    experts = [replace(tensor, offset=tensor.offset + index * size, shape=shape) for index in range(count)]
    return [GgufMatrix(expert, shape) for expert in experts]


def split_rotary_pairs(rows: NDArray[Any], head_size: int) -> NDArray[Any]:
    """GGUF's Llama keeps the two channels that RoPE turns together side by side; we keep them half a head apart."""
    return rows[np.arange(len(rows)).reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel()]
