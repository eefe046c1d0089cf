"""Which adapter is in each of the engine's places, and who waits for one.

An adapter stays until its place is needed. Then the one with the fewest requests gets no new ones, and is replaced when
its last has ended. So the engine never has a request whose adapter is missing. Tenants take turns to have one loaded,
and each chooses by priority and then by arrival.
"""

import asyncio
from bisect import insort
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from headrace.checkpoints.adapters.files import AdapterFiles
from headrace.engine.messages import AdapterLoaded, LoadAdapter
from headrace.errors import CheckpointError, HeadraceError


@dataclass(eq=False)
class Wait:
    adapter: AdapterFiles
    on_end: Callable[[int | HeadraceError], None]  # is given the place, or why there is none
    tenant: str = ""
    priority: int = 0
    place: int | None = None


class AdapterPlaces:
    def __init__(self, count: int, send: Callable[[LoadAdapter], None]) -> None:
        self._send = send
        self._users = [0] * count
        self._free = list(range(count))  # which may still have users
        self._held: OrderedDict[str, int] = OrderedDict()  # by digest, least recently used first
        self._vacated: dict[str, int] = {}  # the free places that have not been overwritten yet, by digest
        self._queues: OrderedDict[str, list[Wait]] = OrderedDict()  # by tenant, in turn; none is empty
        self._loading: Wait | None = None  # the one whose turn it was

    @property
    def is_loading(self) -> bool:
        return self._loading is not None

    @property
    def waiting(self) -> Counter[str]:
        """By tenant, for those that have any."""
        return Counter({tenant: len(queue) for tenant, queue in self._queues.items()})

    def count_waiting(self) -> int:
        return self.waiting.total()

    def holds(self, adapter: AdapterFiles) -> bool:
        return adapter.digest in self._held

    def ask(self, wait: Wait) -> None:
        """The wait ends at once if its adapter has a place. The adapter stays there until `give_back`."""
        if self.holds(wait.adapter):
            self._held.move_to_end(wait.adapter.digest)
            self._admit(wait)
            return
        wait.adapter.check_unchanged()
        insort(self._queues.setdefault(wait.tenant, []), wait, key=attrgetter("priority"))
        self._load_next()

    def give_back(self, wait: Wait) -> None:
        """Its place, or if it has none yet, its turn."""
        if wait.place is not None:
            self._users[wait.place] -= 1
        elif wait in self._queues.get(wait.tenant, ()):
            self._dequeue(wait)
        self._load_next()

    async def try_out(self, adapter: AdapterFiles) -> None:
        """Raises CheckpointError if the engine cannot load it."""
        ends: asyncio.Queue[int | HeadraceError] = asyncio.Queue()
        wait = Wait(adapter, ends.put_nowait)
        self.ask(wait)
        try:
            end = await ends.get()
        finally:
            self.give_back(wait)
        if isinstance(end, HeadraceError):
            raise end

    def on_loaded(self, answer: AdapterLoaded) -> None:
        assert self._loading
        adapter = self._loading.adapter
        self._end_turn(self._loading.tenant)
        self._loading = None
        try:
            if answer.error:
                raise CheckpointError(answer.error)
            adapter.check_unchanged()  # or the cache would hold its work under the digest of other contents
        except CheckpointError as error:
            _fail(self._take_waits_for(adapter), error)
        else:
            self._hand_over(answer.place, adapter)
        self._load_next()

    def on_death(self, death: HeadraceError) -> None:
        """The next engine starts empty, and gets each adapter when it is next asked for."""
        waits = [wait for queue in self._queues.values() for wait in queue]
        self._loading = None
        self._queues.clear()
        self._held.clear()
        self._vacated.clear()
        self._free = list(range(len(self._users)))
        _fail(waits, death)

    def _load_next(self) -> None:
        while self._queues and not self._loading:
            wait = next(iter(self._queues.values()))[0]
            if wait.adapter.digest not in self._vacated:
                self._make_room_and_load(wait)
                return
            self._end_turn(wait.tenant)  # whoever wanted this adapter's place has left, or has got another
            self._hand_over(self._vacated.pop(wait.adapter.digest), wait.adapter)

    def _make_room_and_load(self, wait: Wait) -> None:
        place = next((place for place in self._free if not self._users[place]), None)
        if place is None:
            place = self._vacate()
        if not self._users[place]:
            self._vacated = {digest: other for digest, other in self._vacated.items() if other != place}
            self._loading = wait
            self._send(LoadAdapter(place, str(wait.adapter.path)))

    def _vacate(self) -> int:
        """A place that is idle, or else the one that is being drained."""
        least_used = min(self._held, key=lambda digest: self._users[self._held[digest]], default=None)
        if least_used is None or (self._free and self._users[self._held[least_used]]):
            return self._free[0]
        place = self._held.pop(least_used)
        self._vacated[least_used] = place
        self._free.append(place)
        return place

    def _hand_over(self, place: int, adapter: AdapterFiles) -> None:
        self._free.remove(place)
        self._held[adapter.digest] = place
        for wait in self._take_waits_for(adapter):
            self._admit(wait)

    def _admit(self, wait: Wait) -> None:
        wait.place = self._held[wait.adapter.digest]
        self._users[wait.place] += 1
        wait.on_end(wait.place)

    def _take_waits_for(self, adapter: AdapterFiles) -> list[Wait]:
        waits = [wait for queue in self._queues.values() for wait in queue if wait.adapter.digest == adapter.digest]
        for wait in waits:
            self._dequeue(wait)
        return waits

    def _dequeue(self, wait: Wait) -> None:
        self._queues[wait.tenant].remove(wait)
        if not self._queues[wait.tenant]:
            del self._queues[wait.tenant]

    def _end_turn(self, tenant: str) -> None:
        if tenant in self._queues:
            self._queues.move_to_end(tenant)


def _fail(waits: list[Wait], error: HeadraceError) -> None:
    for wait in waits:
        wait.on_end(type(error)(*error.args))
