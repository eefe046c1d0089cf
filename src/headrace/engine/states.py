"""The slots of recurrent states: one for each running sequence, and the rest for snapshots.

A state cannot be rewound, so a cached prefix is of use only up to a snapshot. Nothing is ever copied. A sequence takes
a snapshot by leaving its slot behind, and its next chunk reads that slot and writes a new one.
"""

from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass

from headrace.backends.interface import PageCopy, StateMove
from headrace.engine.free_list import FreeList
from headrace.engine.page_tree import Label, Match, Node, PageTable, Pin

_LEAST_SLOTS = 2  # a sequence's own, and the snapshot that it starts from
_SNAPSHOT_SHARE = 8  # running sequences leave one slot in this many, or none of them could share a prefix


@dataclass(slots=True, eq=False)
class Snapshot:
    slot: int
    anchor: Node  # the last full page before it, or a root
    label: Label  # the tokens between the two. Any page that begins with them will do
    holders: int = 0  # pins, and sequences that have yet to read it
    heirs: int = 0  # running sequences that started from it


@dataclass(slots=True)
class _Running:
    slot: int
    origin: Snapshot | None  # what it started from
    source: Snapshot | None  # what its next chunk reads, if not its own slot
    is_written: bool = False  # its own slot holds its state


class States:
    def __init__(self, count: int, page_size: int, takes_snapshots: bool) -> None:
        self.lost_snapshots = 0  # evicted, or not taken for want of a slot
        self._count = count
        self._page_size = page_size
        self._takes_snapshots = takes_snapshots
        self._free = FreeList(count)
        self._running: dict[PageTable, _Running] = {}
        self._pinned: dict[Pin, Snapshot] = {}
        self._by_anchor: dict[Node, dict[Label, Snapshot]] = {}
        self._evictable: OrderedDict[Snapshot, None] = OrderedDict()  # least recently used first

    @property
    def usage(self) -> float:
        return len(self._running) / max(self._most_running, 1)

    def resumable(self, match: Match, tokens: list[int]) -> int:
        _, position = self._latest(match, tokens)
        return position

    def can_attach(self, match: Match, tokens: list[int], running: int) -> bool:
        if running >= self._most_running:
            return False
        source, _ = self._latest(match, tokens)
        needed = 2 if source in self._evictable else 1
        return needed <= len(self._free) + len(self._evictable)

    def attach(self, table: PageTable, tokens: list[int], match: Match) -> None:
        source, position = self._latest(match, tokens)
        assert position == match.length
        if source:
            self._hold(source)
            source.heirs += 1
        if not self._free:
            self._evict(self._expendable() or next(iter(self._evictable)))
        self._running[table] = _Running(self._free.take(), source, source)
        self._tell(table)

    def first_copies(self, table: PageTable, token_count: int) -> list[PageCopy]:
        return []

    def can_extend(self, table: PageTable, token_count: int) -> bool:
        return True

    def extend(self, table: PageTable, token_count: int) -> None:
        """A state does not grow."""

    def commit(self, table: PageTable, tokens: list[int]) -> None:
        running = self._running[table]
        is_at_stop = table.computed in table.stops
        if running.is_written and not is_at_stop:
            return
        self._let_go_of_source(running)
        running.is_written = True
        if is_at_stop and self._is_new_place(table, tokens) and self._free_a_slot():
            running.source = self._leave_behind(table, tokens)
            self._hold(running.source)
            running.slot = self._free.take()
            running.is_written = False
        self._tell(table)

    def release(self, table: PageTable, tokens: list[int]) -> None:
        running = self._running[table]
        if running.is_written and self._is_new_place(table, tokens):
            self._leave_behind(table, tokens)
        else:
            self._free.give_back(running.slot)
        self._let_go_of_source(running)
        if origin := running.origin:
            origin.heirs -= 1
            if origin in self._evictable:
                self._evictable.move_to_end(origin)
        del self._running[table]
        table.states = None

    def forget(self, node: Node) -> None:
        for snapshot in list(self._by_anchor.get(node, {}).values()):
            self._drop(snapshot)

    def pin(self, pin: Pin, match: Match) -> None:
        snapshot, _ = self._latest(match, pin.tokens)
        assert snapshot is not None
        self._hold(snapshot)
        self._pinned[pin] = snapshot

    def unpin(self, pin: Pin) -> None:
        self._let_go(self._pinned.pop(pin))

    def has_room_for(self, token_count: int) -> bool:
        return self._count - len(self._pinned) >= _LEAST_SLOTS

    def check_invariants(self, tables: Collection[PageTable], pins: Collection[Pin], nodes: Collection[Node]) -> None:
        assert self._running.keys() == set(tables)
        assert self._pinned.keys() == set(pins)
        assert self._by_anchor.keys() <= set(nodes)
        snapshots = [snapshot for at_anchor in self._by_anchor.values() for snapshot in at_anchor.values()]
        holders = [*self._pinned.values(), *(running.source for running in self._running.values() if running.source)]
        assert set(holders) | self._evictable.keys() == set(snapshots)
        for snapshot in snapshots:
            assert snapshot.holders == holders.count(snapshot)
            assert (snapshot in self._evictable) == (snapshot.holders == 0)
        own_slots = [running.slot for running in self._running.values()]
        self._free.check_complement(own_slots + [snapshot.slot for snapshot in snapshots])

    @property
    def _most_running(self) -> int:
        unpinned = self._count - len(self._pinned)
        if not self._takes_snapshots:
            return unpinned
        return unpinned - max(1, unpinned // _SNAPSHOT_SHARE)

    def _latest(self, match: Match, tokens: list[int]) -> tuple[Snapshot | None, int]:
        """The last snapshot within the match, and its position."""
        size = self._page_size
        start = match.length - match.length % size
        anchor = match.shared or match.root
        while anchor is not None:
            if at_anchor := self._by_anchor.get(anchor):
                for end in range(min(match.length, start + size - 1), start - 1, -1):
                    if snapshot := at_anchor.get(tuple(tokens[start:end])):
                        return snapshot, end
            anchor = anchor.parent
            start -= size
        if match.pin:
            return self._pinned[match.pin], len(match.pin.tokens)
        return None, 0

    def _place(self, table: PageTable, tokens: list[int]) -> tuple[Node, Label]:
        full_pages = table.computed // self._page_size
        own = full_pages - table.pinned_pages
        anchor = table.nodes[own - 1] if own else table.nodes[0].parent
        assert anchor is not None
        return anchor, tuple(tokens[full_pages * self._page_size : table.computed])

    def _is_new_place(self, table: PageTable, tokens: list[int]) -> bool:
        anchor, label = self._place(table, tokens)
        return self._takes_snapshots and label not in self._by_anchor.get(anchor, ())

    def _leave_behind(self, table: PageTable, tokens: list[int]) -> Snapshot:
        anchor, label = self._place(table, tokens)
        snapshot = Snapshot(self._running[table].slot, anchor, label)
        self._by_anchor.setdefault(anchor, {})[label] = snapshot
        self._evictable[snapshot] = None
        return snapshot

    def _tell(self, table: PageTable) -> None:
        running = self._running[table]
        if running.is_written:
            table.states = StateMove(running.slot, running.slot)
        else:
            table.states = StateMove(running.source.slot if running.source else None, running.slot)

    def _free_a_slot(self) -> bool:
        if self._free:
            return True
        if victim := self._expendable():
            self._evict(victim)
            return True
        self.lost_snapshots += 1
        return False

    def _expendable(self) -> Snapshot | None:
        """A snapshot that running sequences started from is in use, like the pages of their prefix."""
        return next((snapshot for snapshot in self._evictable if not snapshot.heirs), None)

    def _evict(self, snapshot: Snapshot) -> None:
        self.lost_snapshots += 1
        self._drop(snapshot)

    def _drop(self, snapshot: Snapshot) -> None:
        del self._evictable[snapshot]
        at_anchor = self._by_anchor[snapshot.anchor]
        del at_anchor[snapshot.label]
        if not at_anchor:
            del self._by_anchor[snapshot.anchor]
        self._free.give_back(snapshot.slot)

    def _hold(self, snapshot: Snapshot) -> None:
        self._evictable.pop(snapshot, None)
        snapshot.holders += 1

    def _let_go(self, snapshot: Snapshot) -> None:
        snapshot.holders -= 1
        if not snapshot.holders:
            self._evictable[snapshot] = None

    def _let_go_of_source(self, running: _Running) -> None:
        if running.source:
            self._let_go(running.source)
            running.source = None
