"""What the layers remember, on the device: the two pools of pages, and the slots of recurrent states."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.backends.memory import Groups, Pools
from headrace.backends.torch.tiles import PAGE_SIZE
from headrace.models.blocks import DeltaNet, KeyValues, Recurrent


class DeltaStates(NamedTuple):
    matrices: Tensor  # [slots, value heads, key size, value size], after the sure tokens
    drafts: Tensor  # [slots, most drafted tokens, the rule's inputs for one]


class Caches:
    def __init__(self, groups: Groups, counts: Pools, max_draft: int, dtype: torch.dtype, device: torch.device) -> None:
        self.counts = counts
        self._dtype = dtype
        self._device = device
        self.key_values: dict[KeyValues, Tensor] = {}  # [2, pages, kv heads, PAGE_SIZE, head size]
        self.full = self._pool(groups.full, counts.pages)
        self.windowed = self._pool(groups.windowed, counts.window_pages)

        # [slots, inputs, channels]: the last sure inputs that a convolution needs, and then the drafted ones.
        self.past_inputs: dict[Recurrent, Tensor] = {}
        self.delta_states: dict[DeltaNet, DeltaStates] = {}
        for layer in groups.recurrent:
            channels, width = layer.convolution.shape
            self.past_inputs[layer] = self._slots(width - 1 + max_draft, channels)
            if isinstance(layer, DeltaNet):
                matrices = self._slots(layer.value_heads, layer.key_size, layer.value_size)
                drafts = self._slots(max_draft, channels + 2 * layer.value_heads)
                self.delta_states[layer] = DeltaStates(matrices, drafts)

    @property
    def bytes(self) -> Pools:
        states = [*self.past_inputs.values(), *(tensor for pair in self.delta_states.values() for tensor in pair)]
        return Pools(*(sum(tensor.nbytes for tensor in pool) for pool in (self.full, self.windowed, states)))

    def _pool(self, layers: list[KeyValues], pages: int) -> list[Tensor]:
        """Layers of one shape lie in one tensor, so that one launch copies their pages."""
        by_shape = defaultdict(list)
        for layer in layers:
            by_shape[layer.heads, PAGE_SIZE, layer.head_size].append(layer)
        pool = []
        for shape, alike in by_shape.items():
            tensor = torch.empty((len(alike), 2, pages, *shape), dtype=self._dtype, device=self._device)
            self.key_values.update(zip(alike, tensor, strict=True))
            pool.append(tensor)
        return pool

    def _slots(self, *shape: int) -> Tensor:
        return torch.empty((self.counts.states, *shape), dtype=torch.float32, device=self._device)
