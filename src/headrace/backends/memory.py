"""What a model's layers remember, and how the memory for it is split between their pools."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

from headrace.models.blocks import KeyValues, Model, Recurrent

# For the CUDA context, which is there before anything can be measured, and for fragmentation.
GPU_MARGIN_BYTES = 1 << 30

_STATE_SHARE = 0.5  # of the memory that one longest sequence leaves
_STATES_PER_SEQUENCE = 2  # its own, and a snapshot
_LEAST_STATES = 4


@dataclass(frozen=True)
class Groups:
    """The layers of each pool. A page or a slot holds all layers of its pool."""

    full: list[KeyValues]
    windowed: list[KeyValues]
    recurrent: list[Recurrent]

    @classmethod
    def of(cls, model: Model, max_length: int) -> "Groups":
        """A window that no sequence outgrows frees nothing, so its layer counts as full."""
        remembered = model.key_values if model.is_causal else []
        windowed = [layer for layer in remembered if layer.window and layer.window < max_length]
        full = [layer for layer in remembered if layer not in windowed]
        return cls(full, windowed, model.recurrents)

    @property
    def window(self) -> int | None:
        return max((layer.window or 0 for layer in self.windowed), default=None)


class Pools(NamedTuple):
    """A number for each pool: how many it has, or the bytes of one."""

    pages: int
    window_pages: int = 0
    states: int = 0

    def total(self, sizes: "Pools") -> int:
        return sum(count * size for count, size in zip(self, sizes, strict=True))


@dataclass(frozen=True)
class Demand:
    """What the pools must serve."""

    sizes: Pools  # the bytes of a page, a window page and a state; 0 for a pool that has no layers
    page_size: int
    window: int | None
    step_tokens: int
    sequences: int

    def of_sequence(self, length: int) -> Pools:
        """What one sequence of that many tokens needs."""
        pages = math.ceil(length / self.page_size)
        window_pages = 0
        if self.window:
            most_held = math.ceil(self.window / self.page_size) + math.ceil(self.step_tokens / self.page_size) + 1
            window_pages = min(pages, most_held)
        return Pools(pages, window_pages, _LEAST_STATES if self.sizes.states else 0)

    def bytes_of_sequence(self, length: int) -> int:
        return self.of_sequence(length).total(self.sizes)

    def split(self, budget: int, max_length: int) -> Pools:
        """Room for one longest sequence first, then for many short ones. No pages means that nothing fits."""
        sizes = self.sizes
        longest = self.of_sequence(max_length)
        spare = budget - longest.total(sizes)
        if spare < 0:
            return self._longest_within(budget, max_length)

        more_states = 0
        if sizes.states:
            more_states = min(int(spare * _STATE_SHARE) // sizes.states, _STATES_PER_SEQUENCE * self.sequences)
            spare -= more_states * sizes.states
        # A sequence that is shorter than the window needs as many pages of one kind as of the other.
        more_window_pages = 0
        if sizes.window_pages:
            levelling = longest.pages - longest.window_pages
            more_window_pages = min(
                spare // sizes.window_pages,
                (spare + levelling * sizes.pages) // (sizes.pages + sizes.window_pages),
            )
            spare -= more_window_pages * sizes.window_pages
        # Where only windows are remembered, pages cost nothing and are just the prefix cache's index.
        more_pages = spare // sizes.pages if sizes.pages else more_window_pages + longest.pages
        return Pools(
            pages=longest.pages + more_pages,
            window_pages=longest.window_pages + more_window_pages,
            states=longest.states + more_states,
        )

    def _longest_within(self, budget: int, max_length: int) -> Pools:
        lengths = range(0, max_length, self.page_size)
        fitting = bisect_right(lengths, budget, key=self.bytes_of_sequence)
        return self.of_sequence(lengths[max(fitting - 1, 0)])
