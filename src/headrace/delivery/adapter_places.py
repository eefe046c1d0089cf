"""Which adapter is in each of the engine's places, and who waits for one.

An adapter stays until its place is needed. Then the one with the fewest requests gets no new ones, and is replaced when
its last has ended. So the engine never has a request whose adapter is missing, and no adapter waits for ever.
"""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from headrace.checkpoints.adapters.files import AdapterFiles
from headrace.engine.messages import AdapterLoaded, LoadAdapter
from headrace.errors import CheckpointError, HeadraceError


class _Wanted(NamedTuple):
    adapter: AdapterFiles
    takers: list[asyncio.Future[int]]


class AdapterPlaces:
    def __init__(self, count: int, send: Callable[[LoadAdapter], None]) -> None:
        self.is_loading = False  # if so, the first that is wanted
        self.waiting: Counter[str] = Counter()  # by tenant, for those that have any
        self._send = send
        self._users = [0] * count
        self._free = list(range(count))  # which may still have users
        self._held: OrderedDict[str, int] = OrderedDict()  # by digest, least recently used first
        self._vacated: dict[str, int] = {}  # the free places that have not been overwritten yet, by digest
        self._wanted: dict[str, _Wanted] = {}  # likewise, in the order of asking

    def holds(self, adapter: AdapterFiles) -> bool:
        return adapter.digest in self._held

    async def take(self, adapter: AdapterFiles, tenant: str = "") -> int:
        """Its place, where it stays until `give_back`."""
        if self.holds(adapter):
            self._held.move_to_end(adapter.digest)
            return self.share(self._held[adapter.digest])
        adapter.check_unchanged()
        taker: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._wanted.setdefault(adapter.digest, _Wanted(adapter, [])).takers.append(taker)
        self._load_next()
        self.waiting[tenant] += 1
        try:
            return await taker
        except asyncio.CancelledError:
            if not taker.cancelled() and not taker.exception():
                self.give_back(taker.result())
            self._load_next()  # it may have held up those behind it
            raise
        finally:
            self.waiting -= Counter([tenant])  # which drops a count of 0

    def share(self, place: int) -> int:
        """One more user of a place that has been taken."""
        self._users[place] += 1
        return place

    def give_back(self, place: int) -> None:
        self._users[place] -= 1
        self._load_next()

    def on_loaded(self, answer: AdapterLoaded) -> None:
        self.is_loading = False
        wanted = self._wanted.pop(next(iter(self._wanted)))
        try:
            if answer.error:
                raise CheckpointError(answer.error)
            wanted.adapter.check_unchanged()  # or the cache would hold its work under the digest of other contents
        except CheckpointError as error:
            _fail(wanted, error)
        else:
            self._hand_over(answer.place, wanted)
        self._load_next()

    def on_death(self, death: HeadraceError) -> None:
        """The next engine starts empty, and gets each adapter when it is next asked for."""
        for wanted in self._wanted.values():
            _fail(wanted, death)
        self.is_loading = False
        self._wanted.clear()
        self._held.clear()
        self._vacated.clear()
        self._free = list(range(len(self._users)))

    def _load_next(self) -> None:
        while self._wanted and not self.is_loading:
            digest, wanted = next(iter(self._wanted.items()))
            if not _still_waiting(wanted):
                del self._wanted[digest]
            elif digest in self._vacated:  # whoever wanted its place has left, or has got another
                self._hand_over(self._vacated.pop(digest), self._wanted.pop(digest))
            else:
                self._make_room_and_load(wanted.adapter)
                return

    def _make_room_and_load(self, adapter: AdapterFiles) -> None:
        place = next((place for place in self._free if not self._users[place]), None)
        if place is None:
            place = self._vacate()
        if not self._users[place]:
            self._vacated = {digest: other for digest, other in self._vacated.items() if other != place}
            self.is_loading = True
            self._send(LoadAdapter(place, str(adapter.path)))

    def _hand_over(self, place: int, wanted: _Wanted) -> None:
        self._free.remove(place)
        self._held[wanted.adapter.digest] = place
        for taker in _still_waiting(wanted):
            taker.set_result(self.share(place))

    def _vacate(self) -> int:
        """A place that is idle, or else the one that is being drained."""
        least_used = min(self._held, key=lambda digest: self._users[self._held[digest]], default=None)
        if least_used is None or (self._free and self._users[self._held[least_used]]):
            return self._free[0]
        place = self._held.pop(least_used)
        self._vacated[least_used] = place
        self._free.append(place)
        return place


def _still_waiting(wanted: _Wanted) -> list[asyncio.Future[int]]:
    return [taker for taker in wanted.takers if not taker.done()]


def _fail(wanted: _Wanted, error: HeadraceError) -> None:
    for taker in _still_waiting(wanted):
        taker.set_exception(type(error)(*error.args))
