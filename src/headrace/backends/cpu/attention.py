"""Lowers attention."""

from headrace.backends.cpu import kernels
from headrace.backends.cpu.builder import Builder, Sink, Source
from headrace.backends.cpu.caches import Caches
from headrace.errors import CheckpointError
from headrace.models.blocks import Attention, KeyValues, RmsNorm, Rope


class AttentionLowering:
    def __init__(self, builder: Builder, caches: Caches) -> None:
        self._builder = builder
        self._caches = caches
        self._angles: dict[Rope, kernels.Buffer] = {}
        self._computed: set[KeyValues] = set()

    def add(self, attention: Attention, source: Source, sink: Sink) -> None:
        builder = self._builder
        key_values = attention.key_values
        width = attention.heads * attention.head_size
        kv_width = key_values.heads * key_values.head_size
        is_first = key_values not in self._computed
        self._computed.add(key_values)
        _check_kernel_exists(attention, reads_another_layer=not is_first)

        queries = builder.buffer("queries", width)
        keys = builder.buffer("keys", kv_width)
        values = builder.buffer("values", kv_width) if key_values.value else keys
        gate = builder.buffer("attention_gate", width) if attention.gate else None
        mixed = builder.buffer("mixed", width)
        angles = self._angles_of(attention.rope)

        targets = [(attention.query, Sink(queries))]
        if is_first:
            targets.append((key_values.key, Sink(keys)))
        if is_first and key_values.value:
            targets.append((key_values.value, Sink(values)))
        if attention.gate and gate:
            targets.append((attention.gate, Sink(gate)))
        builder.add_linears("qkv", source, targets)

        query_heads = _heads(queries, attention.head_size, attention.query_norm, angles)
        key_heads = _heads(keys, attention.head_size, key_values.key_norm, angles)
        value_heads = _heads(values, attention.head_size, key_values.value_norm, None)
        if attention.causal:
            cache, layer = self._caches.place_of(key_values)
            if is_first:
                builder.add("store_kv", kernels.StoreKv(cache, layer, key_heads, value_heads))
                builder.remembered(attention, [queries, gate] if gate else [queries])
            window = key_values.window or 0
            builder.add("attend", kernels.Attend(cache, layer, query_heads, _scoring(attention), mixed, window))
        else:
            bias = attention.distance_bias.table.ravel().tolist() if attention.distance_bias else []
            scale = attention.score_scale
            builder.add("attend", kernels.AttendBothWays(query_heads, key_heads, value_heads, scale, bias, mixed))

        result = Source(mixed, gate, "sigmoid") if gate else Source(mixed)
        builder.add_linears("output", result, [(attention.output, sink)])

    def _angles_of(self, rope: Rope | None) -> kernels.Buffer | None:
        if rope is None:
            return None
        if rope not in self._angles:
            angles = self._builder.lasting_buffer(2 * len(rope.frequencies))
            self._builder.add("rope", kernels.RopeAngles(rope.frequencies.tolist(), rope.gain, angles))
            self._angles[rope] = angles
        return self._angles[rope]


def _heads(source: kernels.Buffer, size: int, norm: RmsNorm | None, angles: kernels.Buffer | None) -> kernels.Heads:
    if norm is None:
        return kernels.Heads(source, size, angles)
    return kernels.Heads(source, size, angles, norm.weight.tolist(), norm.eps)


def _scoring(attention: Attention) -> kernels.Scoring:
    cap = attention.score_cap or 0.0
    sinks = [] if attention.sinks is None else attention.sinks.tolist()
    growth = attention.query_growth
    if growth is None:
        return kernels.Scoring(attention.score_scale, cap, sinks)
    return kernels.Scoring(attention.score_scale, cap, sinks, growth.rate, growth.period)


def _check_kernel_exists(attention: Attention, reads_another_layer: bool) -> None:
    if attention.causal:
        kind = "causal"
        lacking = {"a bias by distance": attention.distance_bias is not None}
    else:
        kind = "bidirectional"
        lacking = {
            "a window": attention.key_values.window is not None,
            "a cap on scores": attention.score_cap is not None,
            "sinks": attention.sinks is not None,
            "queries that grow with position": attention.query_growth is not None,
            "another layer's keys and values": reads_another_layer,
        }
    for feature, is_used in lacking.items():
        if is_used:
            raise CheckpointError(f"the CPU back end cannot run {kind} attention with {feature}")
