"""One budget for all engines' weights and caches, and each engine's share of it."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from headrace.backends.cpu.resources import usable_cores
from headrace.config import EngineConfig
from headrace.errors import ConfigError, blaming
from headrace.registry.needs import Needs, Place, capacity_of, measure, with_share
from headrace.registry.slot import Slot

_MODELS_AT_ONCE = 3  # how many of those that load on demand should fit together
_USABLE_SHARE = 0.9  # of the free memory, for caches to grow into; the rest is for the front and other programs
_GRAIN_BYTES = 1 << 20


class Claim(NamedTuple):
    config: EngineConfig  # it holds the engine to its share
    size: int = 0  # in each of its places
    places: tuple[Place, ...] = ()

    @property
    def wants_most_cores(self) -> bool:
        threads = self.config.threads
        return "host" in self.places and (threads is None or 2 * threads > usable_cores())

    def competes_with(self, other: "Claim") -> bool:
        return any(place in other.places for place in self.places)


class Budget:
    """A share does not depend on what else is loaded just then, so a model has the same context each time."""

    def __init__(self, size: int | None = None) -> None:
        """`size` is of the host's memory, or of each GPU's. None is what is free at the first load."""
        self._size = size
        self._capacities: dict[Place, int] = {}
        self._extras: dict[Place, int] = {}  # what each named model gets beyond a modest cache
        self.is_in_force = size is not None  # if not, an engine plans its own memory, and need not be measured

    def plan(self, named: Sequence[Slot]) -> None:
        """Blocks. Divides the budget among the models that are loaded at the start."""
        if not self.is_in_force:
            return
        all_needs = [self._needs_of(slot) for slot in named]
        for place in {place for needs in all_needs for place in needs.places}:
            self._extras[place] = self._level(place, [needs for needs in all_needs if place in needs.places])

    def claim_for(self, slot: Slot, beside: Claim | None = None) -> Claim:
        """Blocks. Its extra gives way to the claim `beside`. Raises ConfigError for a model that cannot fit alone."""
        if not self.is_in_force:
            return Claim(slot.config)
        needs = self._needs_of(slot)
        usable = min(map(self._usable, needs.places))
        if slot.on_demand:
            extra = max(usable // _MODELS_AT_ONCE - needs.modest, 0)
        else:
            extra = min(self._extras.get(place, 0) for place in needs.places)
        if beside and not set(beside.places).isdisjoint(needs.places):
            extra = min(extra, max(usable - beside.size - needs.modest, 0))
        size = max(min(needs.with_extra(extra), usable), needs.least)
        return Claim(with_share(slot.config, size - needs.draft, needs.places), size, needs.places)

    def fits(self, claim: Claim, others: Iterable[Claim]) -> bool:
        held = list(others)
        return all(claim.size + _held_in(place, held) <= self._capacity(place) for place in claim.places)

    def too_small_for(self, claim: Claim, what: str, others: Iterable[Claim] = ()) -> ConfigError:
        from headrace.backends.cpu.memory_plan import size_text  # late, as it loads NumPy

        held = list(others)
        needed = claim.size + max(_held_in(place, held) for place in claim.places)
        capacity = min(map(self._capacity, claim.places))
        source = "--memory-budget is" if self._size else "the free memory leaves a budget of"
        return ConfigError(
            f"{what} would take {size_text(needed)} of memory, but {source} {size_text(capacity)}: "
            "raise --memory-budget, or use a smaller checkpoint or a shorter --max-model-len"
        )

    def _needs_of(self, slot: Slot) -> Needs:
        with blaming(slot.origin):
            needs = measure(slot.config, slot.locate())
        least = Claim(slot.config, needs.least, needs.places)
        if not self.fits(least, ()):
            raise self.too_small_for(least, slot.name)
        return needs

    def _level(self, place: Place, all_needs: list[Needs]) -> int:
        """The most that each can have beyond a modest cache, with all of them loaded."""
        usable = self._usable(place)
        extras = range(0, usable + 1, _GRAIN_BYTES)
        fitting = bisect_right(extras, usable, key=lambda extra: sum(needs.with_extra(extra) for needs in all_needs))
        return extras[max(fitting - 1, 0)]

    def _usable(self, place: Place) -> int:
        return self._size or int(_USABLE_SHARE * self._capacity(place))

    def _capacity(self, place: Place) -> int:
        if place not in self._capacities:
            self._capacities[place] = self._size or capacity_of(place)
        return self._capacities[place]


def _held_in(place: Place, claims: Iterable[Claim]) -> int:
    return sum(claim.size for claim in claims if place in claim.places)
