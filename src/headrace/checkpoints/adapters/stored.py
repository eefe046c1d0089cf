"""The one form in which both formats hand over an adapter. Its matrices stay on disk."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from headrace.checkpoints.tensor import StoredTensor
from headrace.checkpoints.weights import Matrix


@dataclass(frozen=True, eq=False)
class Factors:
    """A layer's weight gains `gain * up @ down`."""

    tensor: StoredTensor  # for errors to name
    down: Matrix  # [rank, inputs]
    up: Matrix  # [outputs, rank]
    gain: float

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        return self.up.shape[0], self.down.shape[1]


class StoredAdapter(NamedTuple):
    path: Path
    layers: dict[str, Factors]  # by the format's own names
    gguf_architecture: str | None = None

    @property
    def rank(self) -> int:
        return max((factors.rank for factors in self.layers.values()), default=1)


Halves = Mapping[str, StoredTensor]  # by the layer


def paired(downs: Halves, ups: Halves) -> Iterator[tuple[str, StoredTensor, StoredTensor]]:
    for layer in sorted(downs.keys() | ups.keys()):
        if layer not in downs or layer not in ups:
            raise (downs.get(layer) or ups[layer]).error("lacks the other half of its pair")
        down = downs[layer]
        up = ups[layer]
        if len(down.shape) == 3:
            raise down.error("adapts experts or a convolution, which is not supported")
        shapes = (*up.shape, *down.shape)
        if len(down.shape) != 2 or len(up.shape) != 2 or down.shape[0] != up.shape[1] or 0 in shapes:
            raise down.error(f"has shape {list(down.shape)}, which does not go with its pair's {list(up.shape)}")
        yield layer, down, up


def matrix_shape(tensor: StoredTensor) -> tuple[int, int]:
    outputs, inputs = tensor.shape
    return outputs, inputs
