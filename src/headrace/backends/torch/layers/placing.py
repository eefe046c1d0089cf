"""What every layer is made with, and what it is run with."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor, distributed
from torch.nn import functional

from headrace.backends.memory import Groups
from headrace.backends.torch.adapters import Adapters, LowRank
from headrace.backends.torch.batch import Batch
from headrace.backends.torch.caches import Caches
from headrace.backends.torch.device import multiprocessors
from headrace.backends.torch.kernels import Kernels, Norm
from headrace.backends.torch.sharding import Rank
from headrace.backends.torch.tiles import Sight, Tiling
from headrace.backends.torch.weights import PackedWeight, Weight, Weights
from headrace.models import blocks


@dataclass
class Step:
    batch: Batch
    caches: Caches
    layer_inputs: Tensor | None = None  # [rows, slices, width]
    by_position: dict[blocks.Rope | blocks.QueryGrowth, Tensor] = field(default_factory=dict)  # layers share these


class Body(Protocol):
    input_type: torch.dtype
    is_partial: bool  # whether the result is yet to be summed over the ranks

    def run(self, x: Tensor, step: Step) -> Tensor: ...


class Product:
    """Some linears that read one input. Their outputs come side by side."""

    def __init__(self, weights: list[Weight], widths: list[int], kernels: Kernels) -> None:
        self.weights = weights
        self.widths = widths
        self.low_rank: LowRank | None = None
        self._kernels = kernels

    def __call__(self, x: Tensor) -> Tensor:
        products = _side_by_side([self._multiply(x, weight) for weight in self.weights])
        if self.low_rank:
            self.low_rank.add(x, products)
        return products

    def apart(self, x: Tensor) -> list[Tensor]:
        """Each linear's output, as views of one tensor."""
        return list(self(x).split_with_sizes(self.widths, dim=1))

    def grouped(self, x: Tensor, ends: Tensor) -> Tensor:
        """For `Placer.grouped_product`, with rows that are sorted by their group."""
        return _side_by_side([self._kernels.grouped_product(x, weight, ends) for weight in self.weights])

    def _multiply(self, x: Tensor, weight: Weight) -> Tensor:
        if isinstance(weight, PackedWeight):
            return self._kernels.packed_product(x, weight)
        return functional.linear(x, weight.values, weight.bias)


class Placer:
    def __init__(
        self, weights: Weights, kernels: Kernels, rank: Rank, groups: Groups, adapters: Adapters | None = None
    ) -> None:
        self.weights = weights
        self.kernels = kernels
        self.rank = rank
        self.dtype = weights.dtype
        self.stored: set[blocks.KeyValues] = set()  # those that an earlier layer computes
        self._groups = groups
        self._adapters = adapters

    def vector(self, values: blocks.Vector) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.weights.device).contiguous()

    def optional_vector(self, values: blocks.Vector | None) -> Tensor | None:
        return None if values is None else self.vector(values)

    def norm(self, norm: blocks.Norm | None) -> Norm | None:
        if norm is None:
            return None
        bias = self.vector(norm.bias) if isinstance(norm, blocks.LayerNorm) else None
        return Norm(self.vector(norm.weight), float(norm.eps), bias)

    def product(self, *linears: blocks.Linear, dtype: torch.dtype | None = None) -> Product:
        product = self.grouped_product([linears], dtype)
        if self._adapters:
            product.low_rank = self._adapters.for_product(linears, dtype or self.dtype)
        return product

    def grouped_product(self, groups: Sequence[Sequence[blocks.Linear]], dtype: torch.dtype | None = None) -> Product:
        """Each group has linears of the same shapes and forms, and a row meets those of one group."""
        widths = [linear.weight.shape[0] for linear in groups[0]]
        return Product(self.weights.allocate(groups, dtype or self.dtype), widths, self.kernels)

    def sight(self, attention: blocks.Attention) -> Sight:
        layer = attention.key_values
        head_bytes = layer.head_size * self.dtype.itemsize
        tiling = Tiling.of(attention.heads, layer.heads, head_bytes, multiprocessors(self.weights.device))
        return Sight(tiling, layer.window, layer in self._groups.windowed, attention.causal)


def sum_over_ranks(x: Tensor, rank: Rank) -> Tensor:
    if rank.ranks > 1:
        distributed.all_reduce(x)
    return x


def _side_by_side(products: list[Tensor]) -> Tensor:
    return products[0] if len(products) == 1 else torch.cat(products, dim=1)
