"""Cuts a model into the smaller models that the ranks of tensor parallelism run.

A rank has some heads of each attention and delta net, some channels of each MLP, expert and convolution, and a run of
the vocabulary. The sum of a body's results over the ranks is the whole body's result. Every rank has all of what is
small: norms, routers, positions, and the MLPs of layer inputs.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from headrace.backends.torch.columns import Columns, input_groups
from headrace.backends.torch.tiles import ceil_div
from headrace.checkpoints.views import RowSelection
from headrace.checkpoints.weights import QuantizedForm
from headrace.errors import ConfigError
from headrace.models.blocks import (
    Attention,
    Body,
    Branch,
    DeltaNet,
    DistanceBias,
    Experts,
    Indices,
    KeyValues,
    LayerInputMlp,
    Linear,
    Mlp,
    Model,
    Parallel,
    ShortConvolution,
)

AnyBranch = TypeVar("AnyBranch", bound=Branch)


class Rank(NamedTuple):
    number: int = 0
    ranks: int = 1

    def share(self, count: int) -> range:
        """This rank's run of `count` things. Only the last run can be shorter than the others."""
        width = ceil_div(count, self.ranks)
        return range(count)[self.number * width : (self.number + 1) * width]


class _Heads(NamedTuple):
    heads: int
    key_heads: int

    def allow(self, ranks: int) -> bool:
        return self.heads % ranks == 0 and (self.key_heads % ranks == 0 or ranks % self.key_heads == 0)


def check_ranks(model: Model, ranks: int) -> None:
    shapes = list(dict.fromkeys(_head_shapes(model)))
    channels = min(_channel_counts(model), default=model.hidden_size)
    sizes = [size for size in range(1, channels + 1) if all(shape.allow(size) for shape in shapes)]
    if ranks not in sizes:
        parts = " and ".join(f"{heads} heads with {key_heads} key heads" for heads, key_heads in shapes)
        raise ConfigError(
            f"tensor_parallel_size is {ranks}, but {parts or 'this model'} "
            f"can be split only over {', '.join(map(str, sizes))}"
        )


def shard(model: Model, rank: Rank) -> Model:
    if rank.ranks == 1:
        return model
    check_ranks(model, rank.ranks)
    tokens = np.array(rank.share(model.vocabulary_size))
    embedding = replace(model.embedding, tokens=RowSelection(model.embedding.tokens, tokens))
    head = model.head and _outputs(model.head, tokens)
    if head and model.head and model.head.weight is model.embedding.tokens:
        head = replace(head, weight=embedding.tokens)
    layer_inputs = model.layer_inputs and replace(
        model.layer_inputs, table=RowSelection(model.layer_inputs.table, tokens)
    )
    cutter = _Cutter(rank)
    blocks = [cutter.branch(block) for block in model.blocks]
    return replace(model, embedding=embedding, blocks=blocks, head=head, layer_inputs=layer_inputs)


def _head_shapes(model: Model) -> Iterator[_Heads]:
    for body in model.bodies:
        if isinstance(body, Attention):
            yield _Heads(body.heads, body.key_values.heads)
        elif isinstance(body, DeltaNet):
            yield _Heads(body.value_heads, body.key_heads)


def _channel_counts(model: Model) -> Iterator[int]:
    for body in model.bodies:
        if isinstance(body, Mlp):
            yield body.down.weight.shape[1]
        elif isinstance(body, Experts):
            yield body.experts[0].down.weight.shape[1]
        elif isinstance(body, ShortConvolution):
            yield len(body.convolution)


class _Cutter:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._key_values: dict[KeyValues, KeyValues] = {}  # so that layers which share them still do

    def branch(self, branch: AnyBranch) -> AnyBranch:
        return replace(branch, body=self._body(branch.body))

    def _body(self, body: Body | Parallel) -> Body | Parallel:
        match body:
            case Parallel():
                return Parallel(tuple(self.branch(branch) for branch in body.branches))
            case Attention():
                return self._attention(body)
            case Mlp():
                return self._mlp(body)
            case Experts():
                return replace(body, experts=tuple(self._mlp(expert) for expert in body.experts))
            case LayerInputMlp():
                return body
            case DeltaNet():
                return self._delta_net(body)
            case ShortConvolution():
                return self._convolution(body)

    def _attention(self, attention: Attention) -> Attention:
        heads = np.array(self._rank.share(attention.heads))
        channels = _channels(heads, attention.head_size)
        whole = attention.key_values
        if whole not in self._key_values:
            # With fewer key heads than ranks, neighbours repeat one.
            key_heads = np.unique(heads // (attention.heads // whole.heads))
            rows = _channels(key_heads, whole.head_size)
            value = whole.value and _outputs(whole.value, rows)
            self._key_values[whole] = replace(whole, key=_outputs(whole.key, rows), value=value, heads=len(key_heads))
        return replace(
            attention,
            query=_outputs(attention.query, channels),
            key_values=self._key_values[whole],
            output=self._inputs(attention.output, channels),
            heads=len(heads),
            sinks=None if attention.sinks is None else attention.sinks[heads],
            gate=attention.gate and _outputs(attention.gate, channels),
            distance_bias=attention.distance_bias and DistanceBias(attention.distance_bias.table[heads]),
        )

    def _mlp(self, mlp: Mlp) -> Mlp:
        channels = self._whole_groups(mlp.down)
        gate = mlp.gate and _outputs(mlp.gate, channels)
        return replace(mlp, gate=gate, up=_outputs(mlp.up, channels), down=self._inputs(mlp.down, channels))

    def _delta_net(self, net: DeltaNet) -> DeltaNet:
        """Value heads that read one key head go together, wherever they lie."""
        by_key_head = np.argsort(net.key_head_of, kind="stable")
        heads = np.sort(by_key_head[self._rank.share(net.value_heads)])
        key_heads, key_head_of = np.unique(np.take(net.key_head_of, heads), return_inverse=True)
        keys = _channels(key_heads, net.key_size)
        values = _channels(heads, net.value_size)
        all_keys = net.key_heads * net.key_size
        qkv = np.concatenate((keys, all_keys + keys, 2 * all_keys + values))
        return replace(
            net,
            qkv=_outputs(net.qkv, qkv),
            convolution=net.convolution[qkv],
            decay=_outputs(net.decay, heads),
            decay_rates=net.decay_rates[heads],
            strength=_outputs(net.strength, heads),
            gate=_outputs(net.gate, values),
            output=self._inputs(net.output, values),
            key_head_of=tuple(key_head_of.tolist()),
        )

    def _convolution(self, layer: ShortConvolution) -> ShortConvolution:
        channels = self._whole_groups(layer.output)
        return ShortConvolution(
            input_gate=_outputs(layer.input_gate, channels),
            output_gate=_outputs(layer.output_gate, channels),
            value=_outputs(layer.value, channels),
            convolution=layer.convolution[channels],
            output=self._inputs(layer.output, channels),
        )

    def _whole_groups(self, last: Linear) -> Indices:
        """This rank's inputs, where any may go together: whole groups of a quantised matrix, even scattered ones."""
        matrix = last.weight
        ranks = self._rank.ranks
        units: Indices = np.arange(matrix.shape[1])
        if isinstance(matrix.form, QuantizedForm) and matrix.shape[1] >= ranks * matrix.form.group_size:
            units = input_groups(matrix, matrix.form)
        return np.flatnonzero(units * ranks // (units.max() + 1) == self._rank.number)

    def _inputs(self, linear: Linear, columns: Indices) -> Linear:
        bias = linear.bias if self._rank.number == 0 else None
        return linear.with_inputs(Columns(linear.weight, columns), columns, bias)


def _outputs(linear: Linear, rows: Indices) -> Linear:
    return linear.with_outputs(RowSelection(linear.weight, rows.astype(np.intp)), rows)


def _channels(heads: Indices, size: int) -> Indices:
    return (heads[:, None] * size + np.arange(size)).ravel()
