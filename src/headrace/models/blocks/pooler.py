"""What makes one vector of an input's hidden states. The engine computes it, so no back end has to."""

from dataclasses import dataclass
from typing import Literal

from headrace.models.blocks.layers import Vector
from headrace.pooling import Pooling


@dataclass(frozen=True, eq=False)
class Dense:
    """`activation(weight @ x + bias)`, in float32."""

    weight: Vector  # [outputs, inputs]
    bias: Vector | None = None
    activation: Literal["tanh", "relu"] | None = None


@dataclass(frozen=True, eq=False)
class Pooler:
    pooling: Pooling
    layers: tuple[Dense, ...] = ()  # applied in turn to the pooled vector
