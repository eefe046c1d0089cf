"""Runs one rank's share of a model's coarse operations."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed
from torch.nn import functional

from headrace.backends.torch.batch import PAGE_SIZE, Batch, Tiling, ceil_div
from headrace.backends.torch.device import multiprocessors
from headrace.backends.torch.kernels import Norm, kernels_for
from headrace.backends.torch.sharding import Rank, shard
from headrace.backends.torch.weights import PackedWeight, Weight, Weights
from headrace.errors import CheckpointError
from headrace.models.blocks import Block, Linear, Mlp, Model, RmsNorm, Rope


@dataclass(frozen=True)
class _Attention:
    norm: Norm
    qkv: list[Weight]
    output: list[Weight]
    query_norm: Norm | None
    key_norm: Norm | None
    rope: Rope
    window: int | None


@dataclass(frozen=True)
class _Mlp:
    norm: Norm
    gate_up: list[Weight]
    down: list[Weight]


class Transformer:
    """Its matrices are allocated, and empty until `weights.load`. Every rank must make the same calls."""

    def __init__(self, whole: Model, rank: Rank, dtype: torch.dtype, device: torch.device) -> None:
        model = shard(whole, rank)
        self.weights = weights = Weights(dtype, device)
        self.hidden_size = model.hidden_size
        self._rank = rank
        self.kernels = kernels_for(device)
        self.vocabulary = whole.vocabulary_size

        (self._head,) = weights.allocate(model.head)
        tied = model.head.weight is model.embedding.tokens
        (self._embedding,) = [self._head] if tied else weights.allocate(Linear(model.embedding.tokens))
        if isinstance(self._embedding, PackedWeight) and self._embedding.order is not None:
            raise CheckpointError("the embedding is quantised in groups that this back end cannot look rows up in")
        self._blocks = [self._place(block) for block in model.blocks]
        self._final_norm = self._norm(model.final_norm)
        ropes = {block.rope for block in model.attentions}
        self._frequencies = {rope: torch.tensor(rope.frequencies, device=device) for rope in ropes}

        attention = model.attentions[0]
        self.tiling = Tiling.of(attention.heads, attention.key_values.heads, multiprocessors(device))
        self._layers = len(model.attentions)
        self._page_shape = (attention.key_values.heads, PAGE_SIZE, attention.head_size)
        self.page_bytes = (
            self._layers * 2 * attention.key_values.heads * PAGE_SIZE * attention.head_size * dtype.itemsize
        )

    def new_cache(self, pages: int) -> Tensor:
        """[layers, 2, pages, kv heads, PAGE_SIZE, head size]."""
        shape = (self._layers, 2, pages, *self._page_shape)
        return torch.empty(shape, dtype=self.weights.dtype, device=self.weights.device)

    def run(self, batch: Batch, cache: Tensor) -> Tensor:
        """Write the batch's keys and values to `cache`, and return its last hidden states, normalised."""
        kernels = self.kernels
        layers = iter(cache)
        turns = {rope: self._turns(rope, batch.positions) for rope in self._frequencies}
        delta = self._sum_over_ranks(self._embed(batch.tokens))
        residual = torch.zeros_like(delta, dtype=torch.float32)
        for block in self._blocks:
            x = kernels.add_norm(residual, delta, block.norm)
            if isinstance(block, _Attention):
                layer = next(layers)
                qkv = self._project(x, block.qkv)
                x = kernels.rotate_and_store(qkv, turns[block.rope], block.query_norm, block.key_norm, layer, batch)
                delta = self._project(kernels.attend(x, layer, batch, block.window), block.output)
            else:
                delta = self._project(kernels.gated_silu(self._project(x, block.gate_up)), block.down)
            delta = self._sum_over_ranks(delta)
        return kernels.add_norm(residual, delta, self._final_norm)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, the whole vocabulary]."""
        own = self._project(hidden, [self._head])
        ranks = self._rank.ranks
        if ranks == 1:
            return own
        own = functional.pad(own, (0, ceil_div(self.vocabulary, ranks) - own.shape[1]))
        shares = [torch.empty_like(own) for _ in range(ranks)]
        distributed.all_gather(shares, own)
        return torch.cat(shares, dim=1)[:, : self.vocabulary]

    def _embed(self, tokens: Tensor) -> Tensor:
        """Zeros for the tokens that other ranks hold."""
        share = self._rank.share(self.vocabulary)
        own = tokens.clamp(share.start, share.stop - 1)
        rows = self._embedding.rows(own - share.start)[:, : self.hidden_size].to(self.weights.dtype)
        return torch.where((own == tokens)[:, None], rows, 0)

    def _turns(self, rope: Rope, positions: Tensor) -> Tensor:
        angles = positions[:, None] * self._frequencies[rope]
        return torch.cat((angles.cos(), angles.sin()), dim=1) * rope.gain

    def _project(self, x: Tensor, weights: list[Weight]) -> Tensor:
        products = [
            self.kernels.packed_product(x, weight)
            if isinstance(weight, PackedWeight)
            else functional.linear(x, weight.values, weight.bias)
            for weight in weights
        ]
        return products[0] if len(products) == 1 else torch.cat(products, dim=1)

    def _sum_over_ranks(self, x: Tensor) -> Tensor:
        if self._rank.ranks > 1:
            distributed.all_reduce(x)
        return x

    def _place(self, whole: Block) -> _Attention | _Mlp:
        block = whole.body
        allocate = self.weights.allocate
        if isinstance(block, Mlp):
            return _Mlp(self._norm(whole.pre_norm), allocate(block.gate, block.up), allocate(block.down))
        return _Attention(
            norm=self._norm(whole.pre_norm),
            qkv=allocate(block.query, block.key_values.key, block.key_values.value),
            output=allocate(block.output),
            query_norm=self._norm(block.query_norm) if block.query_norm else None,
            key_norm=self._norm(block.key_values.key_norm) if block.key_values.key_norm else None,
            rope=block.rope,
            window=block.key_values.window,
        )

    def _norm(self, norm: RmsNorm) -> Norm:
        return Norm(torch.tensor(norm.weight, device=self.weights.device), norm.eps)
