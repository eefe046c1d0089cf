"""What is looked up by token, position and segment."""

import torch
from torch import Tensor

from headrace.backends.torch.batch import Batch
from headrace.backends.torch.kernels import Joint
from headrace.backends.torch.layers.placing import Placer, sum_over_ranks
from headrace.backends.torch.weights import PackedWeight, Weight
from headrace.checkpoints.weights import Matrix
from headrace.errors import CheckpointError
from headrace.models.blocks import Embedding, LayerInputs, Linear


class Table:
    def __init__(self, matrix: Matrix, placer: Placer, dtype: torch.dtype, placed: Weight | None = None) -> None:
        self._weight = placed or placer.product(Linear(matrix), dtype=dtype).weights[0]
        self._width = matrix.shape[1]
        self._dtype = dtype
        if isinstance(self._weight, PackedWeight) and self._weight.orders is not None:
            raise CheckpointError("an embedding is quantised in groups that this back end cannot look rows up in")

    def rows(self, which: Tensor) -> Tensor:
        return self._weight.rows(which)[:, : self._width].to(self._dtype)


class TokenTable(Table):
    """Each rank has a run of the vocabulary."""

    def __init__(self, matrix: Matrix, vocabulary: int, placer: Placer, placed: Weight | None = None) -> None:
        super().__init__(matrix, placer, placer.dtype, placed)
        self._rank = placer.rank
        self._share = placer.rank.share(vocabulary)

    def rows(self, which: Tensor) -> Tensor:
        own = which.clamp(self._share.start, self._share.stop - 1)
        rows = super().rows(own - self._share.start)
        return sum_over_ranks(torch.where((own == which)[:, None], rows, 0), self._rank)


class EmbeddingLayer:
    """Like a block that adds the tokens' rows to a stream of positions and segments."""

    def __init__(self, embedding: Embedding, tied: Weight | None, vocabulary: int, placer: Placer) -> None:
        self.joint = Joint(scale=float(embedding.gain), sum_norm=placer.norm(embedding.norm))
        self._tokens = TokenTable(embedding.tokens, vocabulary, placer, tied)
        self._positions = None if embedding.positions is None else Table(embedding.positions, placer, torch.float32)
        self._segments = None if embedding.segments is None else Table(embedding.segments, placer, torch.float32)

    def run(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The stream, and what is to be added to it."""
        rows = self._tokens.rows(batch.tokens)
        residual = torch.zeros_like(rows, dtype=torch.float32)
        if self._positions:
            residual += self._positions.rows(batch.positions)
        if self._segments:
            residual += self._segments.rows(batch.segments)
        return residual, rows


class LayerInputsLayer:
    def __init__(self, inputs: LayerInputs, vocabulary: int, placer: Placer) -> None:
        self._kernels = placer.kernels
        self._projection = placer.product(inputs.projection)
        self._norm = placer.norm(inputs.norm)
        self._table = TokenTable(inputs.table, vocabulary, placer)
        self._table_gain = inputs.table_gain
        self._width = len(inputs.norm.weight)

    def run(self, embedded: Tensor, batch: Batch) -> Tensor:
        """float32 [rows, slices, width]."""
        slices = self._kernels.normalize(self._projection(embedded).view(-1, self._width), self._norm, torch.float32)
        slices.add_(self._table.rows(batch.tokens).view_as(slices), alpha=self._table_gain)
        return slices.view(len(embedded), -1, self._width)
