"""The smallest parts: products, norms and activations."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.weights import Matrix

Vector = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Linear:
    weight: Matrix
    bias: Vector | None = None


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
