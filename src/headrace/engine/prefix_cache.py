"""The pages of the KV cache, as radix trees that match prefixes to the token. Each scope has its own.

A sequence holds a path from a root: full pages that it may share, then pages of its own. Those are labelled as soon
as they are allocated, so that others can see what is about to exist.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from itertools import islice

from headrace.backends.interface import PageCopy
from headrace.engine.free_list import FreeList
from headrace.engine.page_tree import (
    Label,
    Match,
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
from headrace.engine.partial_memory import PartialMemory
from headrace.tenants import CacheScope

PINNED = CacheScope(tenant="\0pins")  # where pins are computed. No request has this scope, so none matches part of one


class PrefixCache:
    def __init__(
        self, page_count: int, page_size: int, enabled: bool = True, memories: Sequence[PartialMemory] = ()
    ) -> None:
        self.page_count = page_count
        self.page_size = page_size
        self.memories = memories
        self.recomputed_tokens = 0  # whose pages were cached, but not their state or window
        self._enabled = enabled
        self.pins: list[Pin] = []  # the longest first
        self._roots: dict[tuple[CacheScope, Pin | None], Node] = {}
        self._pinned: set[Node] = set()
        self._free = FreeList(page_count)
        # Least recently used first. Paths are released from the leaf up, so the first is always a leaf.
        self._evictable: OrderedDict[Node, None] = OrderedDict()

    @property
    def available(self) -> int:
        """Pages that are neither pinned nor held by a sequence."""
        return len(self._free) + len(self._evictable)

    @property
    def capacity(self) -> int:
        """Pages that are not pinned."""
        return self.page_count - len(self._pinned)

    @property
    def used_pages(self) -> int:
        """Those that running sequences hold. Where windows or states are fuller, their share of all pages."""
        shares = (math.ceil(memory.usage * self.page_count) for memory in self.memories)
        return max([self.capacity - self.available, *shares])

    def has_room_for(self, token_count: int) -> bool:
        """Whether the pins leave enough for one sequence of that length."""
        if self.capacity * self.page_size < token_count:
            return False
        return all(memory.has_room_for(token_count) for memory in self.memories)

    def pin(self, tokens: list[int]) -> Pin | None:
        """Never evict this prefix, which has just been computed in the scope PINNED. None if that failed."""
        match = self.match(tokens, len(tokens), PINNED, Match())
        if match.length < len(tokens):
            return None
        nodes = list(path_up(match.partial or match.shared))[::-1]
        for node in nodes:
            self._hold(node)
        pin = Pin(tokens, nodes, [node.page for node in nodes if node is not match.partial], match.partial)
        for memory in self.memories:
            memory.pin(pin, match)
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
        # Pins were computed without the adapter.
        pin = None if scope == PINNED or scope.adapter else self._longest_pin(tokens, limit)
        root = self._roots.get((scope, pin))
        known = earlier.longer or earlier
        if known.pin is pin and known.shared is not None and known.shared.parent is not None:
            start = Match(known.length // self.page_size * self.page_size, known.shared, pin=pin, root=root)
        else:
            start = Match(len(pin.pages) * self.page_size if pin else 0, pin=pin, root=root)
        found = self._descend(start, tokens, limit)
        if pin and found.length <= len(pin.tokens):
            return _whole_pin(pin)._replace(awaits=found.awaits)
        # A sequence that has to wait is looked up at every step, so its prefix is not searched until the wait is over.
        if not self.memories or found.awaits:
            return found
        if earlier.awaits and _is_rewriting(earlier.awaits, found):
            return found._replace(awaits=earlier.awaits)
        return self._resumable_part(found, tokens)

    def pages_to_attach(self, match: Match, token_count: int) -> int:
        """By how much `attach` would lower `available`."""
        pinned = len(match.pin.pages) if match.pin else 0
        held = sum(node.holders > 0 for node in path_up(match.shared))
        return self._pages_for(token_count) - pinned - held

    def memories_can_attach(self, match: Match, tokens: list[int], running: int) -> bool:
        return all(memory.can_attach(match, tokens, running) for memory in self.memories)

    def attach(self, table: PageTable, tokens: list[int], match: Match) -> list[PageCopy]:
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
        for memory in self.memories:
            memory.attach(table, tokens, match)
        if match.longer:
            self._rewrite(table, match.length, match.longer)

        size = self.page_size
        shared_nodes = len(table.nodes)
        for start in range(len(table.pages) * size, len(tokens), size):
            self._append_page(table, tuple(tokens[start : start + size]))
        table.computed = match.length
        copies = [copy for memory in self.memories for copy in memory.first_copies(table, len(tokens))]
        if match.partial:
            # The source may just have been evicted. It is still intact: a step makes its copies before it writes.
            first_own = table.nodes[shared_nodes]
            first_own.computed = match.length % size
            copies.append(PageCopy(match.partial.page, first_own.page))
        return copies

    def extend(self, table: PageTable, token_count: int) -> bool:
        """Give the table pages for this many tokens. False, and no change, if there are too few."""
        missing = self._pages_for(token_count) - len(table.pages)
        if missing > 0 and missing > self.available:
            return False
        for memory in self.memories:
            if not memory.can_extend(table, token_count):
                return False
        for _ in range(missing):
            self._append_page(table, ())
        for memory in self.memories:
            memory.extend(table, token_count)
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
        for memory in self.memories:
            memory.commit(table, tokens)

    def forget_copy(self, table: PageTable) -> None:
        """For a table that is about to be released, though the copies that `attach` counted on were never made."""
        table.node_at(table.computed // self.page_size).computed = 0

    def release(self, table: PageTable, tokens: list[int]) -> None:
        """Empty the table. What it computed stays cached until its pages are needed."""
        for memory in self.memories:
            memory.release(table, tokens)
        for node in table.rewritten:
            if node.rewriter is table:
                node.rewriter = None
        table.rewritten = []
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
        pages = []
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
        assert not holders
        self._free.check_complement(pages)
        for memory in self.memories:
            memory.check_invariants(tables, pins, parents)

    def _longest_pin(self, tokens: list[int], limit: int) -> Pin | None:
        for pin in self.pins:
            if len(pin.tokens) <= limit and tokens[: len(pin.tokens)] == pin.tokens:
                return pin
        return None

    def _descend(self, start: Match, tokens: list[int], limit: int) -> Match:
        parent = start.shared or start.root
        if parent is None:
            return start
        size = self.page_size
        length = start.length
        shared = start.shared
        while True:
            child, common = closest(parent.children, tuple(tokens[length : min(length + size, limit)]))
            if child is None:
                return Match(length, shared, pin=start.pin, root=start.root)
            if common > child.computed:
                return Match(length, shared, awaits=child.writer, pin=start.pin, root=start.root)
            if common < size:
                return Match(length + common, shared, child, pin=start.pin, root=start.root)
            shared = parent = child
            length += size

    def _resumable_part(self, longest: Match, tokens: list[int]) -> Match:
        match = longest
        while (length := min(memory.resumable(match, tokens) for memory in self.memories)) < match.length:
            match = self._shortened(match, length)
        if match is longest:
            return match
        return match._replace(awaits=self._rewriter(match.length, longest), longer=longest)

    def _shortened(self, match: Match, length: int) -> Match:
        if match.pin and length == len(match.pin.tokens):
            return _whole_pin(match.pin)
        size = self.page_size
        shared = match.shared
        partial = match.partial
        for _ in range(match.length // size - length // size):
            assert shared is not None
            partial = shared
            shared = None if shared.parent is match.root else shared.parent
        return match._replace(length=length, shared=shared, partial=partial if length % size else None)

    def _rewrite(self, table: PageTable, length: int, longest: Match) -> None:
        """Prompts have parted here twice, so the table is to leave what the next one needs. Others wait for that."""
        self.recomputed_tokens += longest.length - length
        if longest.length - length < self.page_size:
            return
        table.stops.add(longest.length)
        table.rewrites_until = longest.length
        table.rewritten = self._pages_between(length, longest)
        for node in table.rewritten:
            node.rewriter = table

    def _rewriter(self, length: int, longest: Match) -> PageTable | None:
        """A table that has yet to go through what this match lacks."""
        page_end = longest.length - longest.length % self.page_size
        for node in self._pages_between(length, longest):
            table = node.rewriter
            if table and table.computed < min(longest.length, table.rewrites_until, page_end + self.page_size):
                return table
            page_end -= self.page_size
        return None

    def _pages_between(self, length: int, longest: Match) -> list[Node]:
        """The full pages of a match that are not within its first `length` tokens, the last first."""
        count = longest.length // self.page_size - length // self.page_size
        return list(islice(path_up(longest.shared), count))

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
            for memory in self.memories:
                memory.unpin(pin)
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
            self._discard(self._evictable.popitem(last=False)[0])
        return self._free.take()

    def _discard(self, node: Node) -> None:
        parent = unlink(node)
        node.parent = None
        self._free.give_back(node.page)
        for memory in self.memories:
            memory.forget(node)
        if parent.tree and not parent.children:
            del self._roots[parent.tree]
            for memory in self.memories:
                memory.forget(parent)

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


def _is_rewriting(table: PageTable, match: Match) -> bool:
    """Whether the table has yet to go through the match's last full page."""
    if match.shared is None or match.shared.rewriter is not table:
        return False
    return table.computed < min(match.length, table.rewrites_until)


def _whole_pin(pin: Pin) -> Match:
    return Match(len(pin.tokens), None, pin.tail, pin=pin)
