"""The coarse operations that architectures are described in, and that back ends run.

Each reads the residual stream, [tokens, hidden size]; `Attention` and `GatedMlp` add their result to it.
"""

from dataclasses import dataclass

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
    weight: Vector
    eps: float


@dataclass(frozen=True, eq=False)
class Rope:
    """Turns channels i and i + head_size / 2 of a head by `position * frequencies[i]`, then multiplies by `gain`."""

    frequencies: Vector
    gain: float = 1.0


@dataclass(frozen=True, eq=False)
class Attention:
    """Causal grouped-query attention, with scores divided by the root of `head_size`."""

    norm: RmsNorm
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    query_norm: RmsNorm | None = None  # over each head, before RoPE
    key_norm: RmsNorm | None = None
    window: int | None = None  # how many positions a token sees, itself included

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.query, self.key, self.value, self.output


@dataclass(frozen=True, eq=False)
class GatedMlp:
    """`down(silu(gate(x)) * up(x))`."""

    norm: RmsNorm
    gate: Linear
    up: Linear
    down: Linear

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.gate, self.up, self.down


@dataclass(frozen=True, eq=False)
class Model:
    embedding: Matrix  # [vocabulary, hidden size]
    blocks: list[Attention | GatedMlp]
    final_norm: RmsNorm
    head: Linear  # tied embeddings: `head.weight is embedding`
    context_length: int

    @property
    def attentions(self) -> list[Attention]:
        return [block for block in self.blocks if isinstance(block, Attention)]

    @property
    def matrices(self) -> list[Matrix]:
        return [self.embedding, *(linear.weight for block in self.blocks for linear in block.linears), self.head.weight]
