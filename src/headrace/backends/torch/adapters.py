"""What adapters add to products. No shape depends on which row has which adapter, so a graph can replay it.

Each row meets the adapters of all places, as one matrix, and keeps only the ranks of its own. A rank of tensor
parallelism has the rows or columns that its linears have, and the sum over the ranks needs nothing more.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from headrace.models.adapters.adapter import Adapter
from headrace.models.blocks import Linear


class Adapters:
    def __init__(self, places: int, max_rank: int, adaptable: Sequence[Linear], device: torch.device) -> None:
        self.places = places
        self.max_rank = max_rank
        self.is_foreign: Tensor | None = None  # [rows, 1, places * max_rank], or None in a step with no adapter
        self._adaptable = set(adaptable)
        self._device = device
        self._place_of_rank = torch.arange(places * max_rank, dtype=torch.int32, device=device) // max_rank
        self._sites: list[LowRank] = []

    @property
    def bytes(self) -> int:
        return sum(site.bytes for site in self._sites)

    def for_product(self, linears: Sequence[Linear], dtype: torch.dtype) -> "LowRank | None":
        if not self._adaptable.issuperset(linears):
            return None
        self._sites.append(LowRank(self, linears, dtype, self._device))
        return self._sites[-1]

    def begin_step(self, places: Tensor) -> None:
        """Each row's, or -1. It is empty if no row has an adapter."""
        self.is_foreign = places[:, None, None] != self._place_of_rank if len(places) else None

    def load(self, place: int, adapter: Adapter) -> None:
        for site in self._sites:
            site.load(place * self.max_rank, adapter)


class LowRank:
    """For linears that read one input."""

    def __init__(self, adapters: Adapters, linears: Sequence[Linear], dtype: torch.dtype, device: torch.device) -> None:
        self._adapters = adapters
        self._linears = linears
        self._widths = [linear.weight.shape[0] for linear in linears]
        ranks = adapters.places * adapters.max_rank
        self._downs = torch.zeros((len(linears), ranks, linears[0].weight.shape[1]), dtype=dtype, device=device)
        self._ups = [torch.zeros((ranks, width), dtype=dtype, device=device) for width in self._widths]
        self.bytes = self._downs.nbytes + sum(up.nbytes for up in self._ups)

    def add(self, x: Tensor, products: Tensor) -> None:
        is_foreign = self._adapters.is_foreign
        if is_foreign is None:
            return
        reduced = (x @ self._downs.flatten(0, 1).T).view(len(x), len(self._ups), -1)
        reduced.masked_fill_(is_foreign, 0)  # a product with zero would let another adapter's overflow through
        outputs = products.split_with_sizes(self._widths, dim=1)
        for own, up, output in zip(reduced.unbind(1), self._ups, outputs, strict=True):
            output.addmm_(own, up)

    def load(self, first: int, adapter: Adapter) -> None:
        for linear, down, up in zip(self._linears, self._downs, self._ups, strict=True):
            down[first : first + self._adapters.max_rank] = 0
            up[first : first + self._adapters.max_rank] = 0
            if rank := adapter.rank_for(linear):
                update = adapter.update_for(linear)
                largest = max(float(abs(update.up).max()), 1.0)  # `up` meets every row, so it must stay finite
                down[first : first + rank] = torch.from_numpy(update.down * largest)
                up[first : first + rank] = torch.from_numpy(update.up.T / largest)
