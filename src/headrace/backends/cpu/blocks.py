"""Lowers blocks and branches, and hands each body to the module for its kind.

A branch's `pre_norm` and `scale`, and the addition to the residual stream, cost no operation of their own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from headrace.backends.cpu import kernels
from headrace.backends.cpu.attention import AttentionLowering
from headrace.backends.cpu.builder import Builder, Sink, Source
from headrace.backends.cpu.caches import Caches
from headrace.backends.cpu.experts import add_experts
from headrace.backends.cpu.heavy_units import SplitMlp
from headrace.backends.cpu.mlp import add_layer_input_mlp, add_mlp
from headrace.backends.cpu.recurrent import add_delta_net, add_short_convolution
from headrace.models.blocks import (
    Attention,
    Block,
    Body,
    Branch,
    DeltaNet,
    Experts,
    LayerInputMlp,
    Mlp,
    Parallel,
    ShortConvolution,
)


class BlockLowering:
    def __init__(
        self,
        builder: Builder,
        caches: Caches,
        splits: Mapping[Mlp, SplitMlp],
        hidden: kernels.Buffer,
        layer_inputs: Sequence[kernels.Buffer],
    ) -> None:
        self._builder = builder
        self._caches = caches
        self._splits = splits
        self._hidden = hidden
        self._layer_inputs = layer_inputs
        self._attention = AttentionLowering(builder, caches)
        self._side_streams: dict[tuple[str, int], kernels.Buffer] = {}

    def add(self, block: Block) -> None:
        hidden = self._hidden
        self._add_branch(block, hidden, Sink(hidden, adds=True), depth=0)
        if block.sum_norm or block.sum_scale != 1:
            self._builder.add_transfer("norm", Source(hidden, norm=block.sum_norm), Sink(hidden, block.sum_scale))

    def _add_branch(self, branch: Branch, stream: kernels.Buffer, sink: Sink, depth: int) -> None:
        source = Source(stream, norm=branch.pre_norm)
        sink = replace(sink, scale=sink.scale * branch.scale)
        body_sink = Sink(self._side_stream("result", depth)) if branch.post_norm else sink
        if isinstance(branch.body, Parallel):
            self._add_parallel(branch.body, source, body_sink, depth)
        else:
            self._add_body(branch.body, source, body_sink)
        if branch.post_norm:
            self._builder.add_transfer("norm", Source(body_sink.buffer, norm=branch.post_norm), sink)

    def _add_parallel(self, parallel: Parallel, source: Source, sink: Sink, depth: int) -> None:
        stream = source.buffer
        if source.norm or stream is sink.buffer:  # the second branch must not read what the first has added
            stream = self._side_stream("input", depth)
            self._builder.add_transfer("norm", source, Sink(stream))
        for branch in parallel.branches:
            self._add_branch(branch, stream, sink, depth + 1)
            sink = replace(sink, adds=True)

    def _add_body(self, body: Body, source: Source, sink: Sink) -> None:
        match body:
            case Attention():
                self._attention.add(body, source, sink)
            case Mlp():
                add_mlp(self._builder, body, self._splits.get(body), source, sink)
            case Experts():
                add_experts(self._builder, body, self._splits, source, sink)
            case LayerInputMlp():
                add_layer_input_mlp(self._builder, body, self._layer_inputs[body.index], source, sink)
            case DeltaNet():
                add_delta_net(self._builder, self._caches, body, source, sink)
            case ShortConvolution():
                add_short_convolution(self._builder, self._caches, body, source, sink)

    def _side_stream(self, role: str, depth: int) -> kernels.Buffer:
        """As wide as the residual stream. Branches that are nested equally deep use it in turn."""
        if (role, depth) not in self._side_streams:
            self._side_streams[role, depth] = self._builder.lasting_buffer(self._hidden.array().shape[1])
        return self._side_streams[role, depth]
