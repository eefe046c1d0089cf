"""The radix tree of the prefix cache. A node is one page, labelled with its tokens."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from headrace.backends.interface import StateMove
from headrace.tenants import CacheScope

Label = tuple[int, ...]
label_of = attrgetter("label")


@dataclass(slots=True, eq=False)
class Node:
    page: int
    parent: "Node | None"  # None for a root, and once the page has left the tree
    label: Label = ()
    computed: int = 0  # how many of the label's tokens have their keys and values
    holders: int = 0
    writer: "PageTable | None" = None  # the table that is filling the page
    rewriter: "PageTable | None" = None  # one that computes its tokens again, for want of a state or a window
    children: list["Node"] = field(default_factory=list)  # sorted by label
    tree: "tuple[CacheScope, Pin | None] | None" = None  # of a root: whose tree it is, and what it goes on from


@dataclass(slots=True, eq=False)
class Pin:
    """A prefix that every scope may start from. Each scope has a tree of its own for what follows it."""

    tokens: list[int]
    nodes: list[Node]
    pages: list[int]  # those that it fills, which are shared
    tail: Node | None  # the page with the rest of its tokens, which is copied
    users: int = 1  # the tables that start from it, and the cache itself while it is pinned


@dataclass(slots=True, eq=False)
class PageTable:
    """One sequence's pages: those of the pin that it starts from, if any, and then a path from a root."""

    scope: CacheScope
    pin: Pin | None = None
    nodes: list[Node] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)  # the pin's and the nodes', as a back end wants them
    computed: int = 0
    window_pages: list[int] = field(default_factory=list)  # as a back end wants them
    states: StateMove | None = None  # for its next chunk
    stops: set[int] = field(default_factory=set)  # the places that others are expected to go on from
    rewritten: list[Node] = field(default_factory=list)  # those whose `rewriter` it has been
    rewrites_until: int = 0

    @property
    def pinned_pages(self) -> int:
        return len(self.pages) - len(self.nodes)

    def node_at(self, index: int) -> Node:
        if self.pin and index < self.pinned_pages:
            return self.pin.nodes[index]
        return self.nodes[index - self.pinned_pages]


class Match(NamedTuple):
    length: int = 0  # leading tokens that are computed
    shared: Node | None = None  # the last of their full pages
    partial: Node | None = None  # the page that holds the rest of them
    awaits: PageTable | None = None  # one that will soon make it longer or usable; till then it must not be attached
    pin: Pin | None = None  # the pin that they begin with; `shared` is in the tree that goes on from it
    root: Node | None = None  # of that tree
    longer: "Match | None" = None  # what the pages alone would give, if a state or a window is missing for that

    def pages_backwards(self) -> Iterator[Node]:
        if self.partial:
            yield self.partial
        yield from path_up(self.shared)
        if self.pin:
            yield from reversed(self.pin.nodes[: len(self.pin.pages)])


def link(node: Node, parent: Node) -> None:
    node.parent = parent
    insort(parent.children, node, key=label_of)


def path_up(node: Node | None) -> Iterator[Node]:
    while node is not None and node.parent is not None:
        yield node
        node = node.parent


def closest(children: list[Node], wanted: Label) -> tuple[Node | None, int]:
    """The child that shares the most leading tokens with `wanted`, and how many. In sorted order it is a neighbour."""
    index = bisect_left(children, wanted, key=label_of)
    if index < len(children) and wanted and children[index].label == wanted:
        return children[index], len(wanted)
    best = None
    most = 0
    for child in children[max(index - 1, 0) : index + 1]:
        common = 0
        for ours, theirs in zip(wanted, child.label, strict=False):
            if ours != theirs:
                break
            common += 1
        if common > most:
            best = child
            most = common
    return best, most


def covering_sibling(node: Node) -> Node | None:
    """Another page in the same place that has computed all of this one's tokens."""
    assert node.parent is not None
    siblings = node.parent.children
    length = len(node.label)
    for index in range(bisect_left(siblings, node.label, key=label_of), len(siblings)):
        sibling = siblings[index]
        if sibling.label[:length] != node.label:
            break
        if sibling is not node and sibling.computed >= length:
            return sibling
    return None


def unlink(node: Node) -> Node:
    parent = node.parent
    assert parent is not None
    del parent.children[parent.children.index(node, bisect_left(parent.children, node.label, key=label_of))]
    return parent


def relabel(node: Node, label: Label) -> None:
    parent = unlink(node)
    node.label = label
    link(node, parent)
