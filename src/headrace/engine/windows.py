"""The pages of window layers. A sequence holds only those that its next tokens see.

Each belongs to a node of the radix tree, and a prefix is of use up to a place whose whole window still has them. A page
that a sequence has passed is freed at once, unless it is in the window of one of the sequence's stops.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice

from headrace.backends.interface import PageCopy
from headrace.engine.free_list import FreeList
from headrace.engine.page_tree import Match, Node, PageTable, Pin

_PASSED = -1  # in a page table


@dataclass(slots=True, eq=False)
class _Page:
    number: int
    node: Node | None = None  # None if only its writer knows it
    holders: int = 1
    is_kept: bool = False  # it stays cached when nobody holds it


@dataclass(slots=True)
class _Running:
    first: int  # the index, in the page table, of the first page that it holds
    pages: deque[_Page] = field(default_factory=deque)
    published: int = 0  # the index up to which its full pages have been offered to their nodes
    copied: int | None = None  # the page that its first own one begins as


class Windows:
    def __init__(self, count: int, page_size: int, window: int, step_tokens: int, keeps_pages: bool) -> None:
        self.lost_snapshots = 0  # pages that were evicted
        self._count = count
        self._page_size = page_size
        self._window = window
        self._step_tokens = step_tokens
        self._keeps_pages = keeps_pages
        self._free = FreeList(count)
        self._running: dict[PageTable, _Running] = {}
        self._pinned: dict[Pin, list[_Page]] = {}
        self._pinned_count = 0  # pins may share pages
        self._by_node: dict[Node, _Page] = {}
        self._evictable: OrderedDict[_Page, None] = OrderedDict()  # least recently used first

    @property
    def usage(self) -> float:
        unpinned = self._count - self._pinned_count
        return (unpinned - self._available) / max(unpinned, 1)

    def resumable(self, match: Match, tokens: list[int]) -> int:
        floor = len(match.pin.tokens) if match.pin else 0
        position = match.length
        index = self._pages_for(position)
        for node in match.pages_backwards():
            index -= 1
            if position <= floor or index < self._first_seen(position):
                break
            if node not in self._by_node:
                position = index * self._page_size
        return max(position, floor)

    def can_attach(self, match: Match, tokens: list[int], running: int) -> bool:
        shared = self._full_pages_of(match)
        own = self._reach(match.length, len(tokens)) - match.length // self._page_size
        # Leave each running sequence a page to grow into, or the newcomer would be preempted at once.
        return own + sum(not page.holders for page in shared) + running <= self._available

    def attach(self, table: PageTable, tokens: list[int], match: Match) -> None:
        running = self._running[table] = _Running(self._first_seen(match.length))
        running.published = match.length // self._page_size
        for page in self._full_pages_of(match):
            self._hold(page)
            page.is_kept = True
            running.pages.append(page)
        table.window_pages = [_PASSED] * running.first + [page.number for page in running.pages]
        if match.partial:
            source = self._by_node[match.partial]
            running.copied = source.number
            if source in self._evictable:
                self._evictable.move_to_end(source)

    def first_copies(self, table: PageTable, token_count: int) -> list[PageCopy]:
        self.extend(table, token_count)
        source = self._running[table].copied
        if source is None:
            return []
        index = table.computed // self._page_size
        self._keep(table.node_at(index))  # the next match of this prefix may end in either page
        return [PageCopy(source, table.window_pages[index], of_window=True)]

    def can_extend(self, table: PageTable, token_count: int) -> bool:
        return self._reach(table.computed, token_count) - len(table.window_pages) <= self._available

    def extend(self, table: PageTable, token_count: int) -> None:
        for index in range(len(table.window_pages), self._reach(table.computed, token_count)):
            if not self._free:
                self.lost_snapshots += 1
                self._drop(next(iter(self._evictable)))
            page = _Page(self._free.take())
            self._offer(page, table.node_at(index))
            self._running[table].pages.append(page)
            table.window_pages.append(page.number)

    def commit(self, table: PageTable, tokens: list[int]) -> None:
        running = self._running[table]
        full_pages = table.computed // self._page_size
        for index in range(running.published, full_pages):  # a node that filled may have given way to its twin
            self._offer(running.pages[index - running.first], table.node_at(index))
        running.published = full_pages

        while running.first < self._first_seen(table.computed):
            page = running.pages.popleft()
            if any(self._is_in_window(running.first, stop) for stop in table.stops):
                self._keep(table.node_at(running.first))
            self._let_go(page)
            table.window_pages[running.first] = _PASSED
            running.first += 1

    def release(self, table: PageTable, tokens: list[int]) -> None:
        running = self._running.pop(table)
        for index, page in reversed(list(enumerate(running.pages, running.first))):
            self._keep(table.node_at(index))
            self._let_go(page)
        table.window_pages = []

    def forget(self, node: Node) -> None:
        page = self._by_node.get(node)
        if page is None:
            return
        if page.holders:
            del self._by_node[node]
            page.node = None
        else:
            self._drop(page)

    def pin(self, pin: Pin, match: Match) -> None:
        self._pinned[pin] = [self._by_node[node] for node in pin.nodes[self._first_seen(match.length) :]]
        for page in self._pinned[pin]:
            self._hold(page)
        self._count_pinned()

    def unpin(self, pin: Pin) -> None:
        for page in reversed(self._pinned.pop(pin)):
            self._let_go(page)
        self._count_pinned()

    def has_room_for(self, token_count: int) -> bool:
        most_held = self._pages_for(self._window) + self._pages_for(self._step_tokens) + 1
        return self._count - self._pinned_count >= min(most_held, self._pages_for(token_count))

    def check_invariants(self, tables: Collection[PageTable], pins: Collection[Pin], nodes: Collection[Node]) -> None:
        assert self._running.keys() == set(tables)
        assert self._pinned.keys() == set(pins)
        assert self._by_node.keys() <= set(nodes)
        holders = Counter(page for running in self._running.values() for page in running.pages)
        holders.update(page for pages in self._pinned.values() for page in pages)
        pages = holders.keys() | self._evictable.keys()
        assert set(self._by_node.values()) <= pages
        for page in pages:
            assert page.holders == holders[page]
            assert (page in self._evictable) == (page.holders == 0)
        self._free.check_complement([page.number for page in pages])

    @property
    def _available(self) -> int:
        return len(self._free) + len(self._evictable)

    def _count_pinned(self) -> None:
        self._pinned_count = len({page for pages in self._pinned.values() for page in pages})

    def _pages_for(self, token_count: int) -> int:
        return -(-token_count // self._page_size)

    def _first_seen(self, position: int) -> int:
        """Counted from the start of the position's page, so that a match can fall back to there."""
        page_start = position - position % self._page_size
        return max(0, page_start - self._window) // self._page_size

    def _reach(self, computed: int, token_count: int) -> int:
        """How long a page table must be for the next step."""
        return self._pages_for(min(token_count, computed + self._step_tokens))

    def _is_in_window(self, index: int, position: int) -> bool:
        return self._first_seen(position) <= index < self._pages_for(position)

    def _full_pages_of(self, match: Match) -> list[_Page]:
        """Those in the window at its end, in order."""
        count = match.length // self._page_size - self._first_seen(match.length)
        nodes: Iterator[Node] = match.pages_backwards()
        if match.partial:
            next(nodes)
        return [self._by_node[node] for node in islice(nodes, count)][::-1]

    def _offer(self, page: _Page, node: Node) -> None:
        if node not in self._by_node:
            self._by_node[node] = page
            page.node = node

    def _keep(self, node: Node) -> None:
        if self._keeps_pages and node in self._by_node:
            self._by_node[node].is_kept = True

    def _hold(self, page: _Page) -> None:
        self._evictable.pop(page, None)
        page.holders += 1

    def _let_go(self, page: _Page) -> None:
        page.holders -= 1
        if page.holders:
            return
        if page.node and page.is_kept:
            self._evictable[page] = None
        else:
            self._drop(page)

    def _drop(self, page: _Page) -> None:
        self._evictable.pop(page, None)
        if page.node:
            del self._by_node[page.node]
        self._free.give_back(page.number)
