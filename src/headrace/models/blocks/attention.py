"""Attention, and the keys and values that it remembers."""

from dataclasses import dataclass

from headrace.models.blocks.layers import Linear, RmsNorm, Vector


@dataclass(frozen=True, eq=False)
class Rope:
    """Turns channels i and i + len(frequencies) of a head by `position * frequencies[i]`, times `gain`.

    Any further channels stay as they are.
    """

    frequencies: Vector
    gain: float = 1.0


@dataclass(frozen=True)
class QueryGrowth:
    """Multiplies a query by `1 + rate * ln(1 + position // period)`."""

    rate: float
    period: int


@dataclass(frozen=True, eq=False)
class DistanceBias:
    """Adds `table[head, reach + clip(key's position - query's position, -reach, reach)]` to a scaled score."""

    table: Vector  # [heads, 2 * reach + 1]

    @property
    def reach(self) -> int:
        return int(self.table.shape[1]) // 2


@dataclass(frozen=True, eq=False)
class KeyValues:
    """The first `Attention` that holds it computes and stores them. Any later one only reads them."""

    key: Linear
    value: Linear | None  # None: values are the result of `key`, before its norm and RoPE
    heads: int
    head_size: int
    key_norm: RmsNorm | None = None  # over each head, before RoPE
    value_norm: RmsNorm | None = None
    window: int | None = None  # how many positions a token sees, itself included

    @property
    def linears(self) -> tuple[Linear, ...]:
        return (self.key, self.value) if self.value else (self.key,)


@dataclass(frozen=True, eq=False)
class Attention:
    """Grouped-query attention: `output(softmax(cap(score_scale * query . key)) @ value)`."""

    query: Linear
    key_values: KeyValues
    output: Linear
    heads: int
    score_scale: float
    rope: Rope | None  # for queries and keys
    query_norm: RmsNorm | None = None  # over each head, before RoPE
    query_growth: QueryGrowth | None = None
    score_cap: float | None = None  # c in `c * tanh(score / c)`
    sinks: Vector | None = None  # [heads]; a score that joins the softmax's sum, and has no value
    gate: Linear | None = None  # its sigmoid multiplies what `output` reads
    causal: bool = True  # if not, a token sees its whole input, and nothing is remembered
    distance_bias: DistanceBias | None = None  # only where it is not causal

    @property
    def head_size(self) -> int:
        return self.key_values.head_size

    @property
    def linears(self) -> tuple[Linear, ...]:
        """Without those of `key_values`, which may be another layer's."""
        return (self.query, self.output, self.gate) if self.gate else (self.query, self.output)
