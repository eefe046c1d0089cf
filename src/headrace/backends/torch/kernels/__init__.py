"""The operations of a step, twice: in plain PyTorch, which defines them, and in the Triton language for GPUs."""

from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from headrace.backends.torch.batch import Tiles
from headrace.backends.torch.caches import DeltaStates
from headrace.backends.torch.weights import PackedWeight, Weight
from headrace.models import blocks

Activation = blocks.Activation | Literal["sigmoid", "identity"]

UNIT_LENGTH_EPS = 1e-6  # under the root, where the delta rule brings queries and keys to unit length


class Norm(NamedTuple):
    weight: Tensor  # float32
    eps: float
    bias: Tensor | None = None  # with one it is a LayerNorm, and without an RMS norm


class Joint(NamedTuple):
    """How a result joins the residual stream: `sum_scale * sum_norm(residual + scale * post_norm(result))`."""

    post_norm: Norm | None = None
    scale: float = 1.0
    sum_norm: Norm | None = None
    sum_scale: float = 1.0


class Heads(NamedTuple):
    """Runs of columns of one tensor. A layer that reads another's keys and values has only queries."""

    queries: Tensor
    keys: Tensor | None = None
    values: Tensor | None = None


class HeadNorms(NamedTuple):
    query: Norm | None = None
    key: Norm | None = None
    value: Norm | None = None


class Scoring(NamedTuple):
    """As in `blocks.Attention`."""

    scale: float
    window: int | None = None
    causal: bool = True
    cap: float | None = None
    sinks: Tensor | None = None
    distance_bias: Tensor | None = None


class DeltaRule(NamedTuple):
    """As in `blocks.DeltaNet`."""

    decay_rates: Tensor
    key_head_of: Tensor  # int32
    key_heads: int


class Kernels(Protocol):
    """Activations are contiguous [rows, width]. `cache` is one layer's: [2, pages, kv heads, PAGE_SIZE, head size]."""

    def add_norm(self, residual: Tensor, delta: Tensor, joint: Joint, norm: Norm | None, dtype: torch.dtype) -> Tensor:
        """Join `delta` to the float32 `residual`, in place, and return that normalised, in `dtype`."""

    def normalize(self, x: Tensor, norm: Norm | None, dtype: torch.dtype) -> Tensor: ...

    def activate(self, gate: Tensor, factor: Tensor | None, activation: Activation) -> Tensor:
        """`activation(gate) * factor`, in the type of `gate`. Either may be some columns of a wider tensor."""

    def packed_product(self, x: Tensor, weight: PackedWeight) -> Tensor: ...

    def grouped_product(self, x: Tensor, weight: Weight, ends: Tensor) -> Tensor:
        """`weight` stacks a matrix for each group. Rows `ends[g - 1]` to `ends[g]` meet that of group g."""

    def mix_rows(self, x: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        """Row r of the result is the sum over c of `weights[r, c] * x[places[r, c]]`."""

    def rotate_and_store(
        self, heads: Heads, norms: HeadNorms, turns: Tensor | None, growth: Tensor | None, cache: Tensor, tiles: Tiles
    ) -> Tensor:
        """Write keys and values to the cache, and return the queries as [rows, heads, head size].

        A row of `turns` is RoPE's cosines, then its sines. `growth` has a factor for each row's queries.
        """

    def attend(self, queries: Tensor, cache: Tensor, tiles: Tiles, scoring: Scoring) -> Tensor:
        """[rows, heads * head size], with zeros for padding."""

    def copy_pages(self, cache: Tensor, copies: Tensor) -> None:
        """In order. Here `cache` is several layers', and a row of `copies` is a source and a target."""

    def convolve(self, x: Tensor, taps: Tensor, past: Tensor, moves: Tensor, activation: Activation) -> Tensor:
        """float32, with zeros for padding. `past` is a layer's `Caches.past_inputs`; `x` may be some columns."""

    def delta_rule(self, inputs: Tensor, rule: DeltaRule, states: DeltaStates, moves: Tensor) -> Tensor:
        """What the queries read: float32 [rows, value heads * value size], with zeros for padding.

        A row of `inputs` is the queries, keys and values after their convolution, then the decays and the strengths.
        """


def kernels_for(device: torch.device) -> Kernels:
    if device.type == "cuda":
        from headrace.backends.torch.kernels import fused

        return fused
    from headrace.backends.torch.kernels import plain

    return plain
