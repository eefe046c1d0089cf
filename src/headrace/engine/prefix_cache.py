"""The pages of the KV cache, as radix trees that match prefixes to the token. Each scope has its own.

A sequence holds a path from a root: full pages that it may share, then pages of its own. Those are labelled as soon
as they are allocated, so that others can see what is about to exist.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from headrace.backends.interface import PageCopy
from headrace.engine.page_tree import (
    Label,
    Node,
    PageTable,
    Pin,
    closest,
    covering_sibling,
    label_of,
    link,
    path_up,
    relabel,
    unlink,
)
from headrace.tenants import CacheScope

PINNED = CacheScope(tenant="\0pins")  # where pins are computed. No request has this scope, so none matches part of one


class Match(NamedTuple):
    length: int = 0  # leading tokens that are computed
    shared: Node | None = None  # the last of their full pages
    partial: Node | None = None  # the page that holds the rest of them
    awaits: PageTable | None = None  # set if the next token too is in the tree, and this table has yet to compute it
    pin: Pin | None = None  # the pin that they begin with; `shared` is in the tree that goes on from it


class PrefixCache:
    def __init__(self, page_count: int, page_size: int, enabled: bool = True) -> None:
        self.page_count = page_count
        self.page_size = page_size
        self._enabled = enabled
        self.pins: list[Pin] = []  # the longest first
        self._roots: dict[tuple[CacheScope, Pin | None], Node] = {}
        self._pinned: set[Node] = set()
        self._free: list[int] = []
        self._untouched = 0  # pages from here up were never used, and so cost no memory
        # Least recently used first. Paths are released from the leaf up, so the first is always a leaf.
        self._evictable: OrderedDict[Node, None] = OrderedDict()

    @property
    def available(self) -> int:
        """Pages that are neither pinned nor held by a sequence."""
        return len(self._free) + self.page_count - self._untouched + len(self._evictable)

    @property
    def capacity(self) -> int:
        """Pages that are not pinned."""
        return self.page_count - len(self._pinned)

    def pin(self, tokens: list[int]) -> Pin | None:
        """Never evict this prefix, which has just been computed in the scope PINNED. None if that failed."""
        match = self.match(tokens, len(tokens), PINNED, Match())
        if match.length < len(tokens):
            return None
        nodes = list(path_up(match.partial or match.shared))[::-1]
        for node in nodes:
            self._hold(node)
        pin = Pin(tokens, nodes, [node.page for node in nodes if node is not match.partial], match.partial)
        self._pinned.update(nodes)
        self.pins.append(pin)
        self.pins.sort(key=lambda each: len(each.tokens), reverse=True)
        return pin

    def unpin(self, pin: Pin) -> None:
        """Its pages come free once the sequences that start from it have ended."""
        self.pins.remove(pin)
        self._pinned = {node for each in self.pins for node in each.nodes}
        self._leave(pin)

    def match(self, tokens: list[int], limit: int, scope: CacheScope, earlier: Match) -> Match:
        """Find the longest cached prefix of `tokens[:limit]`, going on from an earlier match of the same tokens."""
        if not self._enabled:
            return Match()
        pin = None if scope == PINNED else self._longest_pin(tokens, limit)
        if earlier.pin is pin and earlier.shared is not None and earlier.shared.parent is not None:
            start = Match(earlier.length // self.page_size * self.page_size, earlier.shared, pin=pin)
        else:
            start = Match(len(pin.pages) * self.page_size if pin else 0, pin=pin)
        found = self._descend(start.shared or self._roots.get((scope, pin)), start, tokens, limit)
        if pin and found.length < len(pin.tokens):
            return Match(len(pin.tokens), None, pin.tail, found.awaits, pin)
        return found

    def pages_to_attach(self, match: Match, token_count: int) -> int:
        """By how much `attach` would lower `available`."""
        pinned = len(match.pin.pages) if match.pin else 0
        held = sum(node.holders > 0 for node in path_up(match.shared))
        return self._pages_for(token_count) - pinned - held

    def attach(self, table: PageTable, tokens: list[int], match: Match) -> PageCopy | None:
        """Give an empty table the matched pages, and labelled pages of its own for the rest of `tokens`."""
        if match.pin:
            match.pin.users += 1
            table.pin = match.pin
            table.pages += match.pin.pages
        for node in reversed(list(path_up(match.shared))):
            self._hold(node)
            table.nodes.append(node)
            table.pages.append(node.page)
        if match.partial and match.partial in self._evictable:
            self._evictable.move_to_end(match.partial)

        size = self.page_size
        shared_nodes = len(table.nodes)
        for start in range(len(table.pages) * size, len(tokens), size):
            self._append_page(table, tuple(tokens[start : start + size]))
        table.computed = match.length
        if match.partial is None:
            return None
        # The source may just have been evicted. It is still intact: a step makes its copies before it writes.
        first_own = table.nodes[shared_nodes]
        first_own.computed = match.length % size
        return PageCopy(match.partial.page, first_own.page)

    def extend(self, table: PageTable, token_count: int) -> bool:
        """Give the table pages for this many tokens. False, and no change, if there are too few."""
        missing = self._pages_for(token_count) - len(table.pages)
        if missing > 0 and missing > self.available:
            return False
        for _ in range(missing):
            self._append_page(table, ())
        return True

    def commit(self, table: PageTable, tokens: list[int], computed: int) -> None:
        """Record that `tokens[:computed]` now have their keys and values in the table's pages."""
        size = self.page_size
        for index in range(table.computed // size, self._pages_for(computed)):
            node = table.nodes[index - table.pinned_pages]
            start = index * size
            node.computed = min(size, computed - start)
            if node.computed > len(node.label):
                relabel(node, tuple(tokens[start : start + node.computed]))
            if node.computed == size:
                node.writer = None
                self._merge_with_twin(table, index)
        table.computed = computed

    def rewind(self, table: PageTable) -> None:
        """Forget the tokens that `attach` counted on a copy for, as the copy may not have been made."""
        table.nodes[table.computed // self.page_size - table.pinned_pages].computed = 0
        table.computed -= table.computed % self.page_size

    def release(self, table: PageTable) -> None:
        """Empty the table. What it computed stays cached until its pages are needed."""
        self._let_go(table.nodes)
        if table.pin:
            self._leave(table.pin)
        table.pin = None
        table.nodes = []
        table.pages = []
        table.computed = 0

    def check_invariants(self, tables: Iterable[PageTable]) -> None:
        """Assert that the trees, the free list and these tables (all that there are) account for every page once."""
        tables = list(tables)
        pins = {*self.pins, *(table.pin for table in tables if table.pin)}
        holders = Counter(node for table in tables for node in table.nodes)
        holders.update(node for pin in pins for node in pin.nodes)
        age = {node: index for index, node in enumerate(self._evictable)}
        pages = list(self._free)
        parents = list(self._roots.values())
        assert all(root.children for root in parents)
        for parent in parents:
            assert parent.children == sorted(parent.children, key=label_of)
            for node in parent.children:
                assert node.parent is parent and node.holders == holders.pop(node, 0)
                assert (node in age) == (node.holders == 0)
                assert node.computed == len(node.label) or node.writer is not None
                assert parent not in age or age[node] < age[parent]
                pages.append(node.page)
                parents.append(node)
        assert not holders and sorted(pages) == list(range(self._untouched))

    def _longest_pin(self, tokens: list[int], limit: int) -> Pin | None:
        for pin in self.pins:
            if len(pin.tokens) <= limit and tokens[: len(pin.tokens)] == pin.tokens:
                return pin
        return None

    def _descend(self, parent: Node | None, start: Match, tokens: list[int], limit: int) -> Match:
        if parent is None:
            return start
        size = self.page_size
        length = start.length
        shared = start.shared
        while True:
            child, common = closest(parent.children, tuple(tokens[length : min(length + size, limit)]))
            if child is None:
                return Match(length, shared, pin=start.pin)
            if common > child.computed:
                return Match(length, shared, awaits=child.writer, pin=start.pin)
            if common < size:
                return Match(length + common, shared, child, pin=start.pin)
            shared = parent = child
            length += size

    def _hold(self, node: Node) -> None:
        self._evictable.pop(node, None)
        node.holders += 1

    def _let_go(self, path: list[Node]) -> None:
        for node in reversed(path):
            node.holders -= 1
            if node.holders:
                continue
            if node.writer is not None:
                node.writer = None
                relabel(node, node.label[: node.computed])
            if self._enabled and node.computed and (node.computed == self.page_size or not covering_sibling(node)):
                self._evictable[node] = None
            else:
                self._discard(node)

    def _leave(self, pin: Pin) -> None:
        pin.users -= 1
        if not pin.users:
            self._let_go(pin.nodes)

    def _pages_for(self, token_count: int) -> int:
        return -(-token_count // self.page_size)

    def _append_page(self, table: PageTable, label: Label) -> None:
        node = Node(self._take_page(), None, label, holders=1, writer=table)
        link(node, table.nodes[-1] if table.nodes else self._root(table))
        table.nodes.append(node)
        table.pages.append(node.page)

    def _root(self, table: PageTable) -> Node:
        tree = table.scope, table.pin
        if tree not in self._roots:
            self._roots[tree] = Node(-1, None, tree=tree)
        return self._roots[tree]

    def _take_page(self) -> int:
        if not self._free:
            if self._untouched < self.page_count:
                self._untouched += 1
                return self._untouched - 1
            self._discard(self._evictable.popitem(last=False)[0])
        return self._free.pop()

    def _discard(self, node: Node) -> None:
        parent = unlink(node)
        node.parent = None
        self._free.append(node.page)
        if parent.tree and not parent.children:
            del self._roots[parent.tree]

    def _merge_with_twin(self, table: PageTable, index: int) -> None:
        """Swap a page that just filled for an equal one, if any, so that a prefix has one path only."""
        node = table.nodes[index - table.pinned_pages]
        twin = covering_sibling(node) if self._enabled else None
        if twin is None:
            return
        self._hold(twin)
        for child in node.children:
            link(child, twin)
        table.nodes[index - table.pinned_pages] = twin
        table.pages[index] = twin.page
        self._discard(node)
