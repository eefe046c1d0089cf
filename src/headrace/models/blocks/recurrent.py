"""The bodies that remember a state of fixed size, in float32."""

from dataclasses import dataclass

from headrace.models.blocks.layers import Linear, RmsNorm, Vector


@dataclass(frozen=True, eq=False)
class DeltaNet:
    """The gated delta rule. Each value head keeps a matrix S, [key_size, value_size], and for each token:

    q, k, v = silu(convolution(qkv(x))), with each head of q and k at unit length, and q divided by sqrt(key_size)
    S *= exp(-decay_rates * softplus(decay(x)))
    S += outer(k, sigmoid(strength(x)) * (v - k @ S))
    result = output(norm(q @ S) * silu(gate(x)))
    """

    qkv: Linear  # all queries, then all keys, then all values
    convolution: Vector  # [channels of qkv, width]; causal, and the last tap meets the token itself
    decay: Linear  # one output for each value head
    decay_rates: Vector
    strength: Linear  # one output for each value head
    gate: Linear
    norm: RmsNorm  # over each value head
    output: Linear
    key_head_of: tuple[int, ...]  # for each value head
    key_size: int
    value_size: int

    @property
    def key_heads(self) -> int:
        return max(self.key_head_of) + 1

    @property
    def value_heads(self) -> int:
        return len(self.key_head_of)

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.qkv, self.decay, self.strength, self.gate, self.output


@dataclass(frozen=True, eq=False)
class ShortConvolution:
    """`output(output_gate(x) * convolution(input_gate(x) * value(x)))`."""

    input_gate: Linear
    output_gate: Linear
    value: Linear
    convolution: Vector  # [channels, width]; causal, and the last tap meets the token itself
    output: Linear

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.input_gate, self.output_gate, self.value, self.output


Recurrent = DeltaNet | ShortConvolution
