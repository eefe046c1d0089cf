"""The smallest parts: products, norms and activations."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.weights import Matrix

Vector = NDArray[np.float32]
Indices = NDArray[np.integer]


@dataclass(frozen=True, eq=False)
class Origin:
    """Where a linear's weights lie in a layer that an adapter may name. None is all of them, in their order."""

    layer: str  # as transformers calls it
    shape: tuple[int, int]  # of the whole layer
    own_rows: Indices | range | None = None
    own_columns: Indices | None = None

    @property
    def rows(self) -> Indices:
        return np.arange(self.shape[0]) if self.own_rows is None else np.asarray(self.own_rows)

    @property
    def columns(self) -> Indices:
        return np.arange(self.shape[1]) if self.own_columns is None else self.own_columns

    def of_outputs(self, outputs: Indices | range) -> "Origin":
        return replace(self, own_rows=outputs if self.own_rows is None else self.rows[outputs])

    def of_inputs(self, inputs: Indices) -> "Origin":
        return replace(self, own_columns=self.columns[inputs])


@dataclass(frozen=True, eq=False)
class Linear:
    weight: Matrix
    bias: Vector | None = None
    origins: tuple[Origin, ...] = ()  # several, where one format fuses layers that another keeps apart

    def with_outputs(self, weight: Matrix, outputs: Indices | range) -> "Linear":
        """Some of its outputs, whose rows `weight` holds."""
        bias = None if self.bias is None else self.bias[outputs]
        return Linear(weight, bias, tuple(origin.of_outputs(outputs) for origin in self.origins))

    def with_inputs(self, weight: Matrix, inputs: Indices, bias: Vector | None = None) -> "Linear":
        """What some of its inputs add, whose columns `weight` holds."""
        return Linear(weight, bias, tuple(origin.of_inputs(inputs) for origin in self.origins))


@dataclass(frozen=True, eq=False)
class RmsNorm:
    """`x / sqrt(mean(x * x) + eps) * weight`."""

    weight: Vector
    eps: float


@dataclass(frozen=True, eq=False)
class LayerNorm:
    """`(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`."""

    weight: Vector
    bias: Vector
    eps: float


Norm = RmsNorm | LayerNorm


@dataclass(frozen=True)
class ClampedGate:
    """`(clip(up, -limit, limit) + 1) * g * sigmoid(slope * g)`, where g is `min(gate, limit)`."""

    limit: float
    slope: float


Activation = Literal["silu", "gelu", "gelu_tanh", "relu"] | ClampedGate
