"""Lowers MLPs."""

from collections.abc import Sequence

from headrace.backends.cpu.builder import Builder, Sink, Source
from headrace.models.blocks import Mlp


def add_mlps(builder: Builder, mlps: Sequence[Mlp], source: Source, sink: Sink) -> None:
    """Side by side: all read the source before any adds to the sink. Their widths differ."""
    inners = []
    for mlp in mlps:
        assert mlp.gate
        gate = builder.buffer("gate", mlp.up.weight.shape[0])
        up = builder.buffer("up", mlp.up.weight.shape[0])
        builder.add_linears("gate_up", source, [(mlp.gate, Sink(gate)), (mlp.up, Sink(up))])
        inners.append(Source(up, gate, mlp.activation))
    for mlp, inner in zip(mlps, inners, strict=True):
        builder.add_linears("down", inner, [(mlp.down, sink)])
