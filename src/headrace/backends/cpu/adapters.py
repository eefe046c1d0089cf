"""Lowers what adapters add to the model's products, and fills the places that those operations have for them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from headrace.backends.cpu import kernels
from headrace.backends.cpu.heavy_units import SplitMlp
from headrace.models.adapters.adapter import Adapter, Update, adaptable_linears
from headrace.models.blocks import Linear, Mlp, Model, Vector

_LARGEST_STORED = 2**14  # a matrix is scaled to this, so that float16 holds its small values too


class _Site(NamedTuple):
    """Linears that read one input."""

    op: kernels.AddLowRank
    linears: Sequence[Linear]


class Adapters:
    def __init__(self, model: Model, splits: Mapping[Mlp, SplitMlp], places: int) -> None:
        self.places = places
        self._sites: list[_Site] = []
        self._adaptable = set(adaptable_linears(model))
        self._moved_inputs: dict[Linear, Linear] = {}  # a `down`, and the part that reads its heavy units
        for mlp, split in splits.items():
            if mlp.down in self._adaptable:
                self._adaptable.update(split.light.linears, split.heavy.linears)
                self._moved_inputs[mlp.down] = split.heavy.down

    def op_for(self, source: kernels.RowSource, sinks: Mapping[Linear, kernels.RowSink]) -> kernels.Op | None:
        """What follows the products of these linears."""
        linears = [linear for linear in sinks if linear in self._adaptable]
        if not linears:
            return None
        op = kernels.AddLowRank(source, [sinks[linear] for linear in linears], self.places)
        self._sites.append(_Site(op, linears))
        return op

    def load(self, place: int, adapter: Adapter) -> None:
        for site in self._sites:
            site.op.set(place, None)  # first, so that the old one's memory is free
        arena = kernels.Arena(sum(_bytes(adapter, site.linears) for site in self._sites))
        for site in self._sites:
            changed = [(sink, linear) for sink, linear in enumerate(site.linears) if adapter.rank_for(linear)]
            if changed:
                site.op.set(place, _packed({sink: self._update(adapter, linear) for sink, linear in changed}, arena))

    def _update(self, adapter: Adapter, linear: Linear) -> Update:
        update = adapter.update_for(linear)
        if linear in self._moved_inputs:
            update.down[:, self._moved_inputs[linear].origins[0].columns] = 0
        return update


def _bytes(adapter: Adapter, linears: Sequence[Linear]) -> int:
    ranks = [adapter.rank_for(linear) for linear in linears]
    ups = [kernels.ThinMatrix.bytes(linear.weight.shape[0], rank) for linear, rank in zip(linears, ranks, strict=True)]
    return kernels.ThinMatrix.bytes(sum(ranks), linears[0].weight.shape[1]) + sum(ups)


def _packed(updates: Mapping[int, Update], arena: kernels.Arena) -> kernels.LowRank:
    """`updates` are by the number of their sink."""
    downs = [update.down / _unit(update.down) for update in updates.values()]
    down = _thin(np.concatenate(downs), arena)
    ups = []
    for sink, update in updates.items():
        unit = _unit(update.up)
        ups.append(kernels.UpProjection(sink, _thin(update.up / unit, arena), unit * _unit(update.down)))
    return kernels.LowRank(down, ups)


def _unit(matrix: Vector) -> float:
    """A power of two, so that dividing by it rounds nothing."""
    _, exponent = np.frexp(np.abs(matrix).max())
    return 2.0 ** max(int(exponent), -40) / _LARGEST_STORED


def _thin(matrix: Vector, arena: kernels.Arena) -> kernels.ThinMatrix:
    return kernels.ThinMatrix(np.ascontiguousarray(matrix, np.float16), arena)
