"""Lowers attention."""

from headrace.backends.cpu import kernels
from headrace.backends.cpu.builder import Builder, Sink, Source
from headrace.backends.cpu.caches import Caches
from headrace.models.blocks import Attention, RmsNorm, Rope


class AttentionLowering:
    def __init__(self, builder: Builder, caches: Caches) -> None:
        self._builder = builder
        self._caches = caches
        self._angles: dict[Rope, kernels.Buffer] = {}

    def add(self, attention: Attention, source: Source, sink: Sink) -> None:
        builder = self._builder
        key_values = attention.key_values
        assert attention.rope and key_values.value
        cache, layer = self._caches.place_of(key_values)
        queries = builder.buffer("queries", attention.heads * attention.head_size)
        mixed = builder.buffer("mixed", attention.heads * attention.head_size)
        keys = builder.buffer("keys", key_values.heads * key_values.head_size)
        values = builder.buffer("values", key_values.heads * key_values.head_size)
        angles = self._angles_of(attention.rope)

        targets = [(attention.query, Sink(queries)), (key_values.key, Sink(keys)), (key_values.value, Sink(values))]
        builder.add_linears("qkv", source, targets)
        key_heads = kernels.RotaryHeads(keys, angles, *_norm_arguments(key_values.key_norm))
        builder.add("store_kv", kernels.StoreKv(cache, layer, key_heads, values))
        builder.remembered(attention, [queries])
        query_heads = kernels.RotaryHeads(queries, angles, *_norm_arguments(attention.query_norm))
        builder.add("attend", kernels.Attend(cache, layer, query_heads, mixed, key_values.window or 0))
        builder.add_linears("output", Source(mixed), [(attention.output, sink)])

    def _angles_of(self, rope: Rope) -> kernels.Buffer:
        if rope not in self._angles:
            angles = self._builder.lasting_buffer(2 * len(rope.frequencies))
            self._builder.add("rope", kernels.RopeAngles(rope.frequencies.tolist(), rope.gain, angles))
            self._angles[rope] = angles
        return self._angles[rope]


def _norm_arguments(norm: RmsNorm | None) -> tuple[list[float], float]:
    return ([], 0.0) if norm is None else (norm.weight.tolist(), norm.eps)
