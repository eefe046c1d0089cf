"""The bodies that treat each token by itself."""

from dataclasses import dataclass
from typing import Literal

from headrace.models.blocks.layers import Activation, Linear, RmsNorm, Vector


@dataclass(frozen=True, eq=False)
class Mlp:
    """`down(activation(gate(x)) * up(x))`, or without a gate `down(activation(up(x)))`."""

    gate: Linear | None
    up: Linear
    down: Linear
    activation: Activation = "silu"
    output_gate: Linear | None = None  # has one output, whose sigmoid multiplies the result

    @property
    def linears(self) -> tuple[Linear, ...]:
        return tuple(linear for linear in (self.gate, self.up, self.down, self.output_gate) if linear)


@dataclass(frozen=True, eq=False)
class Router:
    """Scores the experts, chooses the best `top_k`, and weighs each by its score.

    It is computed in float32, because rounding would flip choices.
    """

    logits: Linear
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    choice_bias: Vector | None = None  # added to the scores for choosing, but not for weighing
    normalizes: bool = True  # divides the chosen scores by their sum
    gains: Vector | None = None  # [experts]; multiplies the weights last
    norm: RmsNorm | None = None  # what it reads the branch's input through, in place of the branch's `pre_norm`


@dataclass(frozen=True, eq=False)
class Experts:
    """The weighted sum of the chosen experts, in the order of their numbers. All have one shape and one form."""

    router: Router
    experts: tuple[Mlp, ...]

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.router.logits, *(linear for expert in self.experts for linear in expert.linears)


@dataclass(frozen=True, eq=False)
class LayerInputMlp:
    """`down(activation(gate(x)) * p)`, where p is slice `index` of the model's `LayerInputs`."""

    gate: Linear
    down: Linear
    activation: Activation
    index: int

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.gate, self.down
