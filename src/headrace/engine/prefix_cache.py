"""The pages of the KV cache, as a radix tree that matches prefixes to the token.

A node is one page, labelled with its tokens. A sequence holds a path from a root: full pages that it may share, then
pages of its own. Those are labelled as soon as they are allocated, so that others can see what is about to exist.
"""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from headrace.backends.interface import PageCopy
from headrace.tenants import CacheScope

Label = tuple[int, ...]
_label = attrgetter("label")


@dataclass(slots=True, eq=False)
class Node:
    page: int
    parent: "Node | None"  # None for a root, and once the page has left the tree
    label: Label = ()
    computed: int = 0  # how many of the label's tokens have their keys and values
    holders: int = 0
    writer: "PageTable | None" = None  # the table that is filling the page
    children: list["Node"] = field(default_factory=list)  # sorted by label
    scope: CacheScope | None = None  # of a root: each scope has a tree of its own


@dataclass(slots=True, eq=False)
class PageTable:
    """One sequence's path through the tree."""

    scope: CacheScope
    nodes: list[Node] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)  # the nodes' pages, as a back end wants them
    computed: int = 0


class Match(NamedTuple):
    length: int = 0  # leading tokens that are computed
    shared: Node | None = None  # the last of their full pages
    partial: Node | None = None  # the page that holds the rest of them
    awaits: PageTable | None = None  # set if the next token too is in the tree, and this table has yet to compute it


class PrefixCache:
    def __init__(self, page_count: int, page_size: int, enabled: bool = True) -> None:
        self.page_count = page_count
        self.page_size = page_size
        self._enabled = enabled
        self._roots: dict[CacheScope | None, Node] = {}
        self._pinned: set[Node] = set()  # each counts as one holder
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

    def pin(self, tokens: list[int]) -> None:
        """Never evict the pages of this prefix, which has just been computed."""
        match = self.match(tokens, len(tokens), CacheScope(), Match())
        for node in set(_path_up(match.partial or match.shared)) - self._pinned:
            del self._evictable[node]
            node.holders += 1
            self._pinned.add(node)

    def match(self, tokens: list[int], limit: int, scope: CacheScope, earlier: Match) -> Match:
        """Find the longest cached prefix of `tokens[:limit]`, going on from an earlier match of the same tokens."""
        size = self.page_size
        resumes = earlier.shared is not None and earlier.shared.parent is not None
        shared = earlier.shared if resumes else None
        length = earlier.length // size * size if resumes else 0
        parent = shared or self._roots.get(scope)
        if parent is None or not self._enabled:
            return Match()
        while True:
            child, common = _closest(parent.children, tuple(tokens[length : min(length + size, limit)]))
            if child is None:
                return Match(length, shared)
            if common > child.computed:
                return Match(length, shared, awaits=child.writer)
            if common < size:
                return Match(length + common, shared, child)
            shared = parent = child
            length += size

    def pages_to_attach(self, match: Match, token_count: int) -> int:
        """By how much `attach` would lower `available`."""
        shared = list(_path_up(match.shared))
        return self._pages_for(token_count) - len(shared) + sum(node.holders == 0 for node in shared)

    def attach(self, table: PageTable, tokens: list[int], match: Match) -> PageCopy | None:
        """Give an empty table the matched pages, and labelled pages of its own for the rest of `tokens`."""
        for node in reversed(list(_path_up(match.shared))):
            self._evictable.pop(node, None)
            node.holders += 1
            table.nodes.append(node)
            table.pages.append(node.page)
        if match.partial and match.partial in self._evictable:
            self._evictable.move_to_end(match.partial)

        size, first_own = self.page_size, len(table.nodes)
        for start in range(first_own * size, len(tokens), size):
            self._append_page(table, tuple(tokens[start : start + size]))
        table.computed = match.length
        if match.partial is None:
            return None
        # The source may just have been evicted. It is still intact: a step makes its copies before it writes.
        table.nodes[first_own].computed = match.length % size
        return PageCopy(match.partial.page, table.pages[first_own])

    def pages_to_extend(self, table: PageTable, token_count: int) -> int:
        return max(0, self._pages_for(token_count) - len(table.nodes))

    def extend(self, table: PageTable, token_count: int) -> None:
        for _ in range(self.pages_to_extend(table, token_count)):
            self._append_page(table, ())

    def commit(self, table: PageTable, tokens: list[int], computed: int) -> None:
        """Record that `tokens[:computed]` now have their keys and values in the table's pages."""
        size = self.page_size
        for index in range(table.computed // size, self._pages_for(computed)):
            node, start = table.nodes[index], index * size
            node.computed = min(size, computed - start)
            if node.computed > len(node.label):
                _relabel(node, tuple(tokens[start : start + node.computed]))
            if node.computed == size:
                node.writer = None
                self._merge_with_twin(table, index)
        table.computed = computed

    def rewind(self, table: PageTable) -> None:
        """Forget the tokens that `attach` counted on a copy for, as the copy may not have been made."""
        table.nodes[table.computed // self.page_size].computed = 0
        table.computed -= table.computed % self.page_size

    def release(self, table: PageTable) -> None:
        """Empty the table. What it computed stays cached until its pages are needed."""
        for node in reversed(table.nodes):
            node.holders -= 1
            if node.holders:
                continue
            if node.writer is not None:
                node.writer = None
                _relabel(node, node.label[: node.computed])
            if self._enabled and node.computed and (node.computed == self.page_size or not _covering_sibling(node)):
                self._evictable[node] = None
            else:
                self._discard(node)
        table.nodes, table.pages, table.computed = [], [], 0

    def check_invariants(self, tables: Iterable[PageTable]) -> None:
        """Assert that the tree, the free list and these tables (all that there are) account for every page once."""
        holders = Counter(node for table in tables for node in table.nodes) + Counter(self._pinned)
        age = {node: index for index, node in enumerate(self._evictable)}
        pages, parents = list(self._free), list(self._roots.values())
        assert all(root.children for root in parents)
        for parent in parents:
            assert parent.children == sorted(parent.children, key=_label)
            for node in parent.children:
                assert node.parent is parent and node.holders == holders.pop(node, 0)
                assert (node in age) == (node.holders == 0)
                assert node.computed == len(node.label) or node.writer is not None
                assert parent not in age or age[node] < age[parent]
                pages.append(node.page)
                parents.append(node)
        assert not holders and sorted(pages) == list(range(self._untouched))

    def _pages_for(self, token_count: int) -> int:
        return -(-token_count // self.page_size)

    def _append_page(self, table: PageTable, label: Label) -> None:
        page = self._take_page()
        parent = (
            table.nodes[-1] if table.nodes else self._roots.setdefault(table.scope, Node(-1, None, scope=table.scope))
        )
        node = Node(page, parent, label, holders=1, writer=table)
        insort(parent.children, node, key=_label)
        table.nodes.append(node)
        table.pages.append(page)

    def _take_page(self) -> int:
        if not self._free:
            if self._untouched < self.page_count:
                self._untouched += 1
                return self._untouched - 1
            self._discard(self._evictable.popitem(last=False)[0])
        return self._free.pop()

    def _discard(self, node: Node) -> None:
        parent = _unlink(node)
        node.parent = None
        self._free.append(node.page)
        if parent.parent is None and not parent.children:
            del self._roots[parent.scope]

    def _merge_with_twin(self, table: PageTable, index: int) -> None:
        """Swap a page that just filled for an equal one, if any, so that a prefix has one path only."""
        node = table.nodes[index]
        twin = _covering_sibling(node) if self._enabled else None
        if twin is None:
            return
        self._evictable.pop(twin, None)
        twin.holders += 1
        for child in node.children:
            child.parent = twin
            insort(twin.children, child, key=_label)
        table.nodes[index], table.pages[index] = twin, twin.page
        self._discard(node)


def _path_up(node: Node | None) -> Iterator[Node]:
    while node is not None and node.parent is not None:
        yield node
        node = node.parent


def _closest(children: list[Node], wanted: Label) -> tuple[Node | None, int]:
    """The child that shares the most leading tokens with `wanted`, and how many. In sorted order it is a neighbour."""
    index = bisect_left(children, wanted, key=_label)
    if index < len(children) and wanted and children[index].label == wanted:
        return children[index], len(wanted)
    best, most = None, 0
    for child in children[max(index - 1, 0) : index + 1]:
        common = 0
        for ours, theirs in zip(wanted, child.label, strict=False):
            if ours != theirs:
                break
            common += 1
        if common > most:
            best, most = child, common
    return best, most


def _covering_sibling(node: Node) -> Node | None:
    """Another page in the same place that has computed all of this one's tokens."""
    assert node.parent is not None
    siblings, length = node.parent.children, len(node.label)
    for index in range(bisect_left(siblings, node.label, key=_label), len(siblings)):
        sibling = siblings[index]
        if sibling.label[:length] != node.label:
            break
        if sibling is not node and sibling.computed >= length:
            return sibling
    return None


def _unlink(node: Node) -> Node:
    parent = node.parent
    assert parent is not None
    del parent.children[parent.children.index(node, bisect_left(parent.children, node.label, key=_label))]
    return parent


def _relabel(node: Node, label: Label) -> None:
    parent = _unlink(node)
    node.label = label
    insort(parent.children, node, key=_label)
