"""Experts as two grouped products. No shape depends on the router's choices, so a graph can replay them."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace.backends.torch.layers.mlp import activated, first_linears
from headrace.backends.torch.layers.placing import Placer, Step
from headrace.models.blocks import Experts, Norm


class Grouping(NamedTuple):
    """Rows in the order of the groups that they chose. A row is there once for each of its choices."""

    rows: Tensor  # [rows * choices]
    ends: Tensor  # [groups], int32: where each group's rows end
    places: Tensor  # [rows, choices]: where each choice is in `rows`

    @classmethod
    def of(cls, chosen: Tensor, groups: int) -> "Grouping":
        """`chosen` is [rows, choices]."""
        ascending, order = chosen.flatten().sort(stable=True)
        ends = torch.searchsorted(ascending, torch.arange(groups, device=chosen.device), right=True, out_int32=True)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=chosen.device))
        return cls(order // chosen.shape[1], ends, places.view_as(chosen))


class ExpertsLayer:
    """Applies its branch's `pre_norm` itself, as the router may read the branch's input through another."""

    input_type = torch.float32
    is_partial = True

    def __init__(self, experts: Experts, pre_norm: Norm | None, placer: Placer) -> None:
        router = experts.router
        self._experts = experts.experts
        self._router = router
        self._dtype = placer.dtype
        self._kernels = placer.kernels
        self._norm = placer.norm(pre_norm)
        self._router_norm = placer.norm(router.norm or pre_norm)
        self._logits = placer.product(router.logits, dtype=torch.float32)
        self._choice_bias = placer.optional_vector(router.choice_bias)
        self._gains = placer.optional_vector(router.gains)
        self._first = placer.grouped_product([first_linears(expert) for expert in self._experts])
        self._down = placer.grouped_product([[expert.down] for expert in self._experts])

    def run(self, x: Tensor, step: Step) -> Tensor:
        kernels = self._kernels
        chosen, weights = self._route(kernels.normalize(x, self._router_norm, torch.float32))
        rows, ends, places = Grouping.of(chosen, len(self._experts))
        projected = self._first.grouped(kernels.normalize(x, self._norm, self._dtype)[rows], ends)
        results = self._down.grouped(activated(self._experts[0], projected, kernels), ends)
        return kernels.mix_rows(results, places, weights)

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's experts, and their weights."""
        router = self._router
        logits = self._logits(x)
        scores = logits.softmax(dim=1) if router.scoring == "softmax" else logits.sigmoid()
        ranked = scores if self._choice_bias is None else scores + self._choice_bias
        chosen = ranked.topk(router.top_k).indices
        weights = scores.gather(1, chosen)
        if router.normalizes:
            weights /= weights.sum(dim=1, keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)
        if self._gains is not None:
            weights *= self._gains[chosen]
        return chosen, weights
