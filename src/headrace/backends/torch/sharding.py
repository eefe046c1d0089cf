"""Cuts a model into the smaller models that the ranks of tensor parallelism run.

A rank has some heads of each attention, some channels of each MLP, and a run of the vocabulary. The sum of a block's
results over the ranks is the whole block's result.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.weights import Factor, FloatRows, Matrix, QuantizedForm, QuantizedRows
from headrace.errors import ConfigError
from headrace.models.blocks import Attention, Linear, Mlp, Model

Indices = NDArray[np.integer]


class Rank(NamedTuple):
    number: int = 0
    ranks: int = 1

    def share(self, count: int) -> range:
        """This rank's run of `count` things. Only the last run can be shorter than the others."""
        width = -(-count // self.ranks)
        return range(count)[self.number * width : (self.number + 1) * width]


def check_ranks(model: Model, ranks: int) -> None:
    heads = model.attentions[0].heads
    kv_heads = model.attentions[0].key_values.heads
    sizes = [size for size in range(1, heads + 1) if heads % size == 0 and 0 in (kv_heads % size, size % kv_heads)]
    if ranks not in sizes:
        raise ConfigError(
            f"tensor_parallel_size is {ranks}, but {heads} heads with {kv_heads} key heads "
            f"can be split only over {', '.join(map(str, sizes))}"
        )


def shard(model: Model, rank: Rank) -> Model:
    if rank.ranks == 1:
        return model
    check_ranks(model, rank.ranks)
    tokens = np.array(rank.share(model.vocabulary_size))
    head = _outputs(model.head, tokens)
    embedding = head.weight if model.head.weight is model.embedding.tokens else _Rows(model.embedding.tokens, tokens)
    blocks = [
        replace(
            block, body=_attention(block.body, rank) if isinstance(block.body, Attention) else _mlp(block.body, rank)
        )
        for block in model.blocks
    ]
    return replace(model, embedding=replace(model.embedding, tokens=embedding), blocks=blocks, head=head)


def input_groups(matrix: Matrix, form: QuantizedForm) -> NDArray[np.int32]:
    groups = matrix.group_index()
    return np.arange(matrix.shape[1], dtype=np.int32) // form.group_size if groups is None else groups


def _attention(block: Attention, rank: Rank) -> Attention:
    heads = rank.share(block.heads)
    group = block.heads // block.key_values.heads
    size = block.head_size
    kv_heads = range(heads[0] // group, heads[-1] // group + 1)  # with fewer of them than ranks, neighbours repeat one
    channels = np.arange(heads.start * size, heads.stop * size)
    kv_channels = np.arange(kv_heads.start * size, kv_heads.stop * size)
    return replace(
        block,
        query=_outputs(block.query, channels),
        key_values=replace(
            block.key_values,
            key=_outputs(block.key_values.key, kv_channels),
            value=_outputs(block.key_values.value, kv_channels),
            heads=len(kv_heads),
        ),
        output=_inputs(block.output, channels, rank),
        heads=len(heads),
    )


def _mlp(block: Mlp, rank: Rank) -> Mlp:
    """Any channels may go together, so a rank takes whole groups of `down`, even where they are scattered."""
    down = block.down.weight
    units: Indices = np.arange(down.shape[1])
    if isinstance(down.form, QuantizedForm) and down.shape[1] >= rank.ranks * down.form.group_size:
        units = input_groups(down, down.form)
    channels = np.flatnonzero(units * rank.ranks // (units.max() + 1) == rank.number)
    gate = _outputs(block.gate, channels)
    up = _outputs(block.up, channels)
    return replace(block, gate=gate, up=up, down=_inputs(block.down, channels, rank))


def _outputs(linear: Linear, rows: Indices) -> Linear:
    return Linear(_Rows(linear.weight, rows), None if linear.bias is None else linear.bias[rows])


def _inputs(linear: Linear, columns: Indices, rank: Rank) -> Linear:
    return Linear(_Columns(linear.weight, columns), linear.bias if rank.number == 0 else None)


class _Rows:
    """Some rows of a matrix, in ascending order."""

    def __init__(self, whole: Matrix, rows: Indices) -> None:
        self._whole = whole
        self._rows = rows
        self.shape = (len(rows), whole.shape[1])
        self.form = whole.form

    def group_index(self) -> NDArray[np.int32] | None:
        return self._whole.group_index()

    def read(self, start: int, stop: int) -> FloatRows | QuantizedRows:
        first = int(self._rows[start])
        last = int(self._rows[stop - 1])
        span = self._whole.read(first, last + 1)
        kept = self._rows[start:stop] - first
        if not isinstance(span, QuantizedRows):
            return span[kept]

        def cut(factor: Factor) -> Factor:
            return Factor(factor.base[kept], None if factor.multiplier is None else factor.multiplier[kept])

        return QuantizedRows(span.codes[kept], cut(span.scale), cut(span.offset) if span.offset else None)


class _Columns:
    """Some columns of a matrix. Groups keep the numbers that they have in the whole."""

    def __init__(self, whole: Matrix, columns: Indices) -> None:
        self._whole = whole
        self._columns = columns
        self.shape = (whole.shape[0], len(columns))
        self.form = whole.form

    def group_index(self) -> NDArray[np.int32] | None:
        return input_groups(self._whole, self.form)[self._columns] if isinstance(self.form, QuantizedForm) else None

    def read(self, start: int, stop: int) -> FloatRows | QuantizedRows:
        rows = self._whole.read(start, stop)
        if isinstance(rows, QuantizedRows):
            return replace(rows, codes=rows.codes.take(self._columns, axis=1))
        return rows.take(self._columns, axis=1)
