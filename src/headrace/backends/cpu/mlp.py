"""Lowers MLPs."""

from collections.abc import Sequence
from dataclasses import replace

from headrace.backends.cpu import kernels
from headrace.backends.cpu.builder import Builder, Sink, Source, Target
from headrace.backends.cpu.heavy_units import SplitMlp
from headrace.models.blocks import LayerInputMlp, Mlp


def add_mlp(builder: Builder, mlp: Mlp, split: SplitMlp | None, source: Source, sink: Sink) -> None:
    parts = split or (mlp,)
    if mlp.output_gate is None:
        _add_sum(builder, parts, source, sink)
        return
    gate = builder.buffer("output_gate", 1)
    ungated = builder.buffer("ungated", mlp.down.weight.shape[0])
    builder.add_linears("gate_up", source, [(mlp.output_gate, Sink(gate))])
    _add_sum(builder, parts, source, Sink(ungated))
    builder.add_transfer("down", Source(ungated, gate, "sigmoid"), sink)


def add_layer_input_mlp(
    builder: Builder, mlp: LayerInputMlp, layer_input: kernels.Buffer, source: Source, sink: Sink
) -> None:
    gate = builder.buffer("gate", mlp.gate.weight.shape[0])
    builder.add_linears("gate_up", source, [(mlp.gate, Sink(gate))])
    builder.add_linears("down", Source(layer_input, gate, mlp.activation), [(mlp.down, sink)])


def units_of(builder: Builder, mlp: Mlp, rows: int) -> Source:
    """What `down` reads. MLPs of one width share its buffers."""
    width = mlp.up.weight.shape[0]
    gate = builder.buffer("gate", width, rows) if mlp.gate else None
    return Source(builder.buffer("up", width, rows), gate, mlp.activation)


def unit_targets(mlp: Mlp, units: Source) -> list[Target]:
    """The products that fill `units`."""
    up = (mlp.up, Sink(units.buffer))
    return [(mlp.gate, Sink(units.gate)), up] if mlp.gate and units.gate else [up]


def _add_sum(builder: Builder, parts: Sequence[Mlp], source: Source, sink: Sink) -> None:
    """The parts' widths differ, and all read the source before any writes the sink."""
    all_units = [units_of(builder, part, builder.max_rows) for part in parts]
    for part, units in zip(parts, all_units, strict=True):
        builder.add_linears("gate_up", source, unit_targets(part, units))
    for part, units in zip(parts, all_units, strict=True):
        builder.add_linears("down", units, [(part.down, sink)])
        sink = replace(sink, adds=True)
