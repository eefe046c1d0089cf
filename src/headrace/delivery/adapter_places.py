"""Which adapter is in each of the engine's places, and who waits for one.

An adapter stays until its place is needed. Then the one with the fewest requests gets no new ones, and is replaced when
its last has ended. So the engine never has a request whose adapter is missing, and no adapter waits for ever.
"""

import asyncio
from collections import OrderedDict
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
        self.waiting = 0
        self._send = send
        self._users = [0] * count
        self._free = list(range(count))  # which may still have users
        self._held: OrderedDict[str, int] = OrderedDict()  # by digest, least recently used first
        self._wanted: dict[str, _Wanted] = {}  # likewise, in the order of asking

    def holds(self, adapter: AdapterFiles) -> bool:
        return adapter.digest in self._held

    async def take(self, adapter: AdapterFiles) -> int:
        """Its place, where it stays until `give_back`."""
        if self.holds(adapter):
            self._held.move_to_end(adapter.digest)
            return self.share(self._held[adapter.digest])
        adapter.check_unchanged()
        taker: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._wanted.setdefault(adapter.digest, _Wanted(adapter, [])).takers.append(taker)
        self._load_next()
        self.waiting += 1
        try:
            return await taker
        except asyncio.CancelledError:
            if not taker.cancelled() and not taker.exception():
                self.give_back(taker.result())
            raise
        finally:
            self.waiting -= 1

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
            self._free.remove(answer.place)
            self._held[wanted.adapter.digest] = answer.place
            for taker in _still_waiting(wanted):
                taker.set_result(self.share(answer.place))
        self._load_next()

    def on_death(self, death: HeadraceError) -> None:
        """The next engine starts empty, and gets each adapter when it is next asked for."""
        for wanted in self._wanted.values():
            _fail(wanted, death)
        self.is_loading = False
        self._wanted.clear()
        self._held.clear()
        self._free = list(range(len(self._users)))

    def _load_next(self) -> None:
        if self.is_loading:
            return
        while self._wanted and not _still_waiting(next(iter(self._wanted.values()))):
            del self._wanted[next(iter(self._wanted))]
        if not self._wanted:
            return
        place = next((place for place in self._free if not self._users[place]), None)
        if place is None:
            place = self._vacate()
        if not self._users[place]:
            self.is_loading = True
            self._send(LoadAdapter(place, str(next(iter(self._wanted.values())).adapter.path)))

    def _vacate(self) -> int:
        """A place that is idle, or else the one that is being drained."""
        least_used = min(self._held, key=lambda digest: self._users[self._held[digest]], default=None)
        if least_used is None or (self._free and self._users[self._held[least_used]]):
            return self._free[0]
        self._free.append(self._held.pop(least_used))
        return self._free[-1]


def _still_waiting(wanted: _Wanted) -> list[asyncio.Future[int]]:
    return [taker for taker in wanted.takers if not taker.done()]


def _fail(wanted: _Wanted, error: HeadraceError) -> None:
    for taker in _still_waiting(wanted):
        taker.set_exception(type(error)(*error.args))
