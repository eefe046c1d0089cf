"""Lowers MLPs."""

from dataclasses import replace

from headrace.backends.cpu import kernels
from headrace.backends.cpu.builder import Builder, Sink, Source, Target
from headrace.backends.cpu.heavy_units import SplitMlp
from headrace.models.blocks import LayerInputMlp, Mlp


def add_mlp(builder: Builder, mlp: Mlp, split: SplitMlp | None, source: Source, sink: Sink) -> None:
    if mlp.output_gate is None:
        _add_sum(builder, mlp, split, source, sink)
        return
    gate = builder.buffer("output_gate", 1)
    ungated = builder.buffer("ungated", mlp.down.weight.shape[0])
    builder.add_linears("gate_up", source, [(mlp.output_gate, Sink(gate))])
    _add_sum(builder, mlp, split, source, Sink(ungated))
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


def _add_sum(builder: Builder, mlp: Mlp, split: SplitMlp | None, source: Source, sink: Sink) -> None:
    if split is None:
        _add_plain(builder, mlp, source, sink)
        return
    # The parts' widths differ, and both read the source before either writes the sink.
    heavy_units = units_of(builder, split.heavy, builder.max_rows)
    builder.add_linears("gate_up", source, unit_targets(split.heavy, heavy_units))
    _add_plain(builder, split.light, source, sink)
    builder.add_linears("down", heavy_units, [(split.heavy.down, replace(sink, adds=True))])


def _add_plain(builder: Builder, mlp: Mlp, source: Source, sink: Sink) -> None:
    units = units_of(builder, mlp, builder.max_rows)
    with builder.fusing_mlp("mlp"):
        builder.add_linears("gate_up", source, unit_targets(mlp, units))
        builder.add_linears("down", units, [(mlp.down, sink)])
