"""Reading the tensors of one module of a checkpoint, and taking fused ones apart."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.views import RowRun, RowSelection
from headrace.checkpoints.weights import Matrix
from headrace.errors import CheckpointError
from headrace.models.blocks import LayerNorm, Linear, Origin, Vector


class Weights:
    """Names are relative to `module`, such as `model.layers.0`."""

    def __init__(self, checkpoint: Checkpoint, module: str = "") -> None:
        self.checkpoint = checkpoint
        self._prefix = f"{module}." if module else ""

    def at(self, name: str) -> "Weights":
        return Weights(self.checkpoint, self._prefix + name)

    def has(self, name: str) -> bool:
        return self.checkpoint.has(self._prefix + name)

    def skip(self, *names: str) -> None:
        for name in names:
            self.checkpoint.skip(self._prefix + name)

    def vector(self, name: str, *shape: int) -> Vector:
        return self.checkpoint.vector(self._prefix + name, *shape)

    def matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        return self.checkpoint.matrix(self._prefix + name, outputs, inputs)

    def stack(self, name: str, count: int, outputs: int, inputs: int, transposed: bool = False) -> list[Matrix]:
        return self.checkpoint.stack(self._prefix + name, count, outputs, inputs, transposed)

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False, transposed: bool = False) -> Linear:
        """`bias` demands one. It is used anyway if it is there, as no setting announces it in GGUF."""
        weight = self.checkpoint.matrix(self._prefix + name, outputs, inputs, transposed)
        origins = (self.origin(name, outputs, inputs),)
        if not bias and not self.has(f"{name}.bias"):
            return Linear(weight, None, origins)
        values = self.vector(f"{name}.bias", outputs)
        # Some GPTQ exports give every layer a bias of zeros.
        return Linear(weight, values if values.any() else None, origins)

    def part(self, name: str, fused: str, sizes: Mapping[str, int], inputs: int, bias: bool = False) -> Linear:
        """One of the layers that `sizes` lists with their outputs. The layer `fused` may hold them all, end to end."""
        if self.has(fused):
            parts = split(self.linear(fused, sum(sizes.values()), inputs, bias), list(sizes.values()))
            linear = parts[list(sizes).index(name)]
        else:
            linear = self.linear(name, sizes[name], inputs, bias)
        return replace(linear, origins=self.origins_of_part(name, fused, sizes, inputs))

    def origin(self, name: str, outputs: int, inputs: int) -> Origin:
        return Origin(self._prefix + name, (outputs, inputs))

    def origins_of_part(self, name: str, fused: str, sizes: Mapping[str, int], inputs: int) -> tuple[Origin, Origin]:
        first = sum(list(sizes.values())[: list(sizes).index(name)])
        together = self.origin(fused, sum(sizes.values()), inputs).of_outputs(range(first, first + sizes[name]))
        return self.origin(name, sizes[name], inputs), together

    def layer_norm(self, name: str, size: int, eps: float) -> LayerNorm:
        return LayerNorm(self.vector(f"{name}.weight", size), self.vector(f"{name}.bias", size), eps)

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.checkpoint.config_path}: {problem}")


def split(fused: Linear, sizes: Sequence[int]) -> list[Linear]:
    """The products whose outputs lie end to end."""
    parts = []
    first = 0
    for size in sizes:
        parts.append(fused.with_outputs(RowRun(fused.weight, first, size), range(first, first + size)))
        first += size
    return parts


def select_outputs(linear: Linear, outputs: NDArray[np.intp]) -> Linear:
    return linear.with_outputs(RowSelection(linear.weight, outputs), outputs)
