"""How bodies are put together: in branches, in blocks, and in a model."""

from collections.abc import Iterator
from dataclasses import dataclass

from headrace.checkpoints.weights import Matrix
from headrace.models.blocks.attention import Attention, KeyValues
from headrace.models.blocks.layers import Linear, Norm, RmsNorm
from headrace.models.blocks.mlp import Experts, LayerInputMlp, Mlp
from headrace.models.blocks.pooler import Pooler
from headrace.models.blocks.recurrent import DeltaNet, Recurrent, ShortConvolution

Body = Attention | Mlp | Experts | LayerInputMlp | DeltaNet | ShortConvolution


@dataclass(frozen=True, eq=False)
class Branch:
    """`scale * post_norm(body(pre_norm(x)))`."""

    pre_norm: Norm | None
    body: "Body | Parallel"
    post_norm: Norm | None = None
    scale: float = 1.0

    def bodies(self) -> Iterator[Body]:
        if isinstance(self.body, Parallel):
            for branch in self.body.branches:
                yield from branch.bodies()
        else:
            yield self.body


@dataclass(frozen=True, eq=False)
class Parallel:
    """The sum of branches that read the same input."""

    branches: tuple[Branch, ...]


@dataclass(frozen=True, eq=False)
class Block(Branch):
    """A branch of the residual stream, which becomes `sum_scale * sum_norm(x + branch(x))`."""

    sum_norm: Norm | None = None
    sum_scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Embedding:
    """`norm(gain * tokens[token] + positions[position] + segments[segment])`."""

    tokens: Matrix  # [vocabulary, hidden size]
    gain: float = 1.0
    positions: Matrix | None = None
    segments: Matrix | None = None  # row 1 is for the second text of a pair
    norm: Norm | None = None


@dataclass(frozen=True, eq=False)
class LayerInputs:
    """`norm(projection(embedding)) + table_gain * table[token]`: a slice, normed alone, for each `LayerInputMlp`."""

    projection: Linear
    norm: RmsNorm
    table: Matrix
    table_gain: float


@dataclass(frozen=True, eq=False)
class Model:
    embedding: Embedding
    blocks: list[Block]
    final_norm: Norm | None
    head: Linear | None  # None if it only encodes. Tied embeddings: `head.weight is embedding.tokens`
    context_length: int
    logit_cap: float | None = None  # c in `c * tanh(logit / c)`
    layer_inputs: LayerInputs | None = None
    pooler: Pooler | None = None  # if it was made to embed, or to score
    gguf_architecture: str | None = None  # if it was read from GGUF, which has some rows in an order of its own

    @property
    def hidden_size(self) -> int:
        return self.embedding.tokens.shape[1]

    @property
    def vocabulary_size(self) -> int:
        return self.embedding.tokens.shape[0]

    @property
    def bodies(self) -> list[Body]:
        return [body for block in self.blocks for body in block.bodies()]

    @property
    def attentions(self) -> list[Attention]:
        return [body for body in self.bodies if isinstance(body, Attention)]

    @property
    def is_causal(self) -> bool:
        return all(attention.causal for attention in self.attentions)

    @property
    def key_values(self) -> list[KeyValues]:
        """Each once, however many layers read it."""
        return list(dict.fromkeys(attention.key_values for attention in self.attentions))

    @property
    def recurrents(self) -> list[Recurrent]:
        return [body for body in self.bodies if isinstance(body, Recurrent)]

    @property
    def linears(self) -> list[Linear]:
        """All but the head."""
        linears = [linear for body in self.bodies for linear in body.linears]
        linears += [linear for key_values in self.key_values for linear in key_values.linears]
        if self.layer_inputs:
            linears.append(self.layer_inputs.projection)
        return linears

    @property
    def tables(self) -> list[Matrix]:
        """The matrices that rows are looked up in."""
        layer_table = self.layer_inputs.table if self.layer_inputs else None
        tables = (self.embedding.tokens, self.embedding.positions, self.embedding.segments, layer_table)
        return [table for table in tables if table is not None]

    @property
    def matrices(self) -> list[Matrix]:
        """A tied head is there twice."""
        head = [self.head.weight] if self.head else []
        return [*self.tables, *(linear.weight for linear in self.linears), *head]
