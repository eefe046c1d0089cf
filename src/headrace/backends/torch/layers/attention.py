"""Attention over pages: the cache's, or for a model that is not causal, pages that last only for the layer."""

import torch
from torch import Tensor

from headrace.backends.torch.kernels import HeadNorms, Heads, Scoring
from headrace.backends.torch.layers.placing import Placer, Step
from headrace.backends.torch.tiles import PAGE_SIZE, pages_for
from headrace.models.blocks import Attention


class AttentionLayer:
    is_partial = True

    def __init__(self, attention: Attention, placer: Placer) -> None:
        key_values = attention.key_values
        self.input_type = placer.dtype
        self._attention = attention
        self._kernels = placer.kernels
        self._sight = placer.sight(attention)
        self._stores = key_values not in placer.stored or not attention.causal
        placer.stored.add(key_values)

        linears = [attention.query]
        if self._stores:
            linears += key_values.linears
        if attention.gate:
            linears.append(attention.gate)
        self._inputs = placer.product(*linears)
        self._output = placer.product(attention.output)
        self._frequencies = placer.vector(attention.rope.frequencies) if attention.rope else None
        self._norms = HeadNorms(
            query=placer.norm(attention.query_norm),
            key=placer.norm(key_values.key_norm),
            value=placer.norm(key_values.value_norm),
        )
        self._scoring = Scoring(
            scale=attention.score_scale,
            window=key_values.window,
            causal=attention.causal,
            cap=attention.score_cap,
            sinks=placer.optional_vector(attention.sinks),
            distance_bias=placer.vector(attention.distance_bias.table) if attention.distance_bias else None,
        )

    def run(self, x: Tensor, step: Step) -> Tensor:
        kernels = self._kernels
        queries, *others = self._inputs.apart(x)
        gate = others.pop() if self._attention.gate else None
        heads = Heads(queries, others[0], others[-1]) if self._stores else Heads(queries)
        cache = self._cache(x, step)
        tiles = step.batch.tiles[self._sight]
        queries = kernels.rotate_and_store(heads, self._norms, self._turns(step), self._growth(step), cache, tiles)
        mixed = kernels.attend(queries, cache, tiles, self._scoring)
        if gate is not None:
            mixed = kernels.activate(gate, mixed, "sigmoid")
        return self._output(mixed)

    def _cache(self, x: Tensor, step: Step) -> Tensor:
        key_values = self._attention.key_values
        if self._attention.causal:
            return step.caches.key_values[key_values]
        return x.new_empty((2, pages_for(len(x)), key_values.heads, PAGE_SIZE, key_values.head_size))

    def _turns(self, step: Step) -> Tensor | None:
        rope = self._attention.rope
        if rope is None or self._frequencies is None:
            return None
        if rope not in step.by_position:
            angles = step.batch.positions[:, None] * self._frequencies
            step.by_position[rope] = torch.cat((angles.cos(), angles.sin()), dim=1) * rope.gain
        return step.by_position[rope]

    def _growth(self, step: Step) -> Tensor | None:
        growth = self._attention.query_growth
        if growth is None:
            return None
        if growth not in step.by_position:
            periods = step.batch.positions // growth.period
            step.by_position[growth] = 1 + growth.rate * periods.float().log1p()
        return step.by_position[growth]
