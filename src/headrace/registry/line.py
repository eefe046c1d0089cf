"""The loads that wait for room: whose turn it is, and which engines have to go for each."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile
from typing import NamedTuple

from headrace.registry.budget import Budget, Claim
from headrace.registry.slot import Slot


class Load(NamedTuple):
    slot: Slot
    claim: Claim
    beside: Slot | None  # this engine is not unloaded to make room


class Line:
    """Loads get their room in the order of asking, but one may pass those that it costs nothing."""

    def __init__(self, budget: Budget, claims: Mapping[Slot, Claim]) -> None:
        """`claims` are those of the engines that hold memory. The caller keeps them up to date."""
        self._budget = budget
        self._claims = claims
        self._loads: list[Load] = []

    @contextmanager
    def waiting(self, load: Load) -> Iterator[None]:
        self._loads.append(load)
        try:
            yield
        finally:
            self._loads.remove(load)

    def may_go(self, load: Load) -> bool:
        ahead = takewhile(lambda other: other is not load, self._loads)
        return all(self._may_pass(load, other) for other in ahead if other.claim.competes_with(load.claim))

    def victims(self, load: Load) -> list[Slot]:
        """Those that have to go, if any. Raises ConfigError if it would not fit even then."""
        staying = self._staying(load)
        if not self._budget.fits(load.claim, staying.values()):
            name = load.slot.name
            what = f"the old and the new weights of {name} together" if load.beside else f"{name} and the classifiers"
            raise self._budget.too_small_for(load.claim, what, staying.values())
        return [slot for slot in self._claims if slot not in staying]

    def _may_pass(self, load: Load, ahead: Load) -> bool:
        """It fits now, and no more engines have to go for the one ahead because of it."""
        fits_now = self._budget.fits(load.claim, self._claims.values())
        return fits_now and self._budget.fits(ahead.claim, [*self._staying(ahead).values(), load.claim])

    def _staying(self, load: Load) -> dict[Slot, Claim]:
        """What is left once the load fits, or no more can go. The idle go first, least recently used first."""
        rivals = [slot for slot, claim in self._claims.items() if claim.competes_with(load.claim)]
        rivals = [slot for slot in rivals if slot is not load.beside and (slot.is_retired or not slot.stays)]
        rivals.sort(key=lambda slot: (not slot.unloading, not slot.is_idle, not slot.closers, slot.last_used))
        staying = dict(self._claims)
        for rival in rivals:
            if self._budget.fits(load.claim, staying.values()):
                break
            del staying[rival]
        return staying
