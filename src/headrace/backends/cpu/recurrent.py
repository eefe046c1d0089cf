"""Lowers the delta net and the short convolution. Each of their operations keeps its own part of every state slot."""

from headrace.backends.cpu import kernels
from headrace.backends.cpu.builder import Builder, Sink, Source
from headrace.backends.cpu.caches import Caches
from headrace.models.blocks import DeltaNet, ShortConvolution, Vector


def add_delta_net(builder: Builder, caches: Caches, net: DeltaNet, source: Source, sink: Sink) -> None:
    channels = len(net.convolution)
    width = net.value_heads * net.value_size
    qkv = builder.buffer("delta_qkv", channels)
    convolved = builder.buffer("convolved", channels)
    decay = builder.buffer("decay", net.value_heads)
    strength = builder.buffer("strength", net.value_heads)
    gate = builder.buffer("delta_gate", width)
    mixed = builder.buffer("mixed", width)

    targets = [(net.qkv, Sink(qkv)), (net.gate, Sink(gate)), (net.decay, Sink(decay)), (net.strength, Sink(strength))]
    builder.add_linears("qkv", source, targets)
    convolution = kernels.Convolution(
        _taps(net.convolution), silu=True, input=qkv, input_gate=None, output_gate=None, output=convolved
    )
    builder.add("convolve", kernels.Convolve(convolution, caches.pools.states, caches.max_draft))
    heads = kernels.DeltaHeads(
        net.key_head_of, net.decay_rates.tolist(), net.key_size, net.value_size, net.norm.weight.tolist(), net.norm.eps
    )
    rule = kernels.DeltaRule(heads, convolved, decay, strength, mixed, caches.pools.states, caches.max_draft)
    builder.add("delta_rule", rule)
    builder.remembered(net, [mixed, gate])
    builder.add_linears("output", Source(mixed, gate, "silu"), [(net.output, sink)])


def add_short_convolution(builder: Builder, caches: Caches, body: ShortConvolution, source: Source, sink: Sink) -> None:
    channels = len(body.convolution)
    values = builder.buffer("values", channels)
    input_gate = builder.buffer("input_gate", channels)
    output_gate = builder.buffer("output_gate", channels)
    mixed = builder.buffer("mixed", channels)

    targets = [(body.value, Sink(values)), (body.input_gate, Sink(input_gate)), (body.output_gate, Sink(output_gate))]
    builder.add_linears("qkv", source, targets)
    convolution = kernels.Convolution(
        _taps(body.convolution), silu=False, input=values, input_gate=input_gate, output_gate=output_gate, output=mixed
    )
    builder.add("convolve", kernels.Convolve(convolution, caches.pools.states, caches.max_draft))
    builder.remembered(body, [mixed])
    builder.add_linears("output", Source(mixed), [(body.output, sink)])


def _taps(convolution: Vector) -> list[float]:
    """Tap by tap."""
    taps: list[float] = convolution.T.ravel().tolist()
    return taps
