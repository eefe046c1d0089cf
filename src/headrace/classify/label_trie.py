"""Finds the probabilities of some labels, asking the model only where their tokens part.

At each such fork, the tokens that lead on to a label are normalised to sum to 1. A label's probability is the
product along its way: the chance that sampling, if it could write nothing but labels, would write this one.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple

from headrace.tasks import together

END = -1  # stands for the model's end tokens, and closes every label
TOLERANCE = 0.01  # a fork that holds more is opened, so no probability is further than this from exact

# Given the tokens so far and some that may follow, the model's log probability of each.
Score = Callable[[list[int], list[int]], Coroutine[Any, Any, list[float]]]


class Node(NamedTuple):
    """A fork, or a leaf with one label."""

    path: list[int]
    labels: list[int]  # the indexes of those below
    children: dict[int, "Node"]

    def deepest_fork(self) -> int:
        """The length of the longest path at which the model may be asked."""
        if not self.children:
            return 0
        return max(len(self.path), *(child.deepest_fork() for child in self.children.values()))


class _Branch(NamedTuple):
    node: Node
    log_mass: float
    unscaled: float  # the log of its mass before normalising


class Ranking(NamedTuple):
    best: int
    probabilities: list[float]
    confidence: float  # the best label's product before normalising


def build_trie(paths: Sequence[list[int]]) -> Node:
    """The paths must differ from each other."""
    closed = [[*path, END] for path in paths]

    def node(labels: list[int], depth: int) -> Node:
        if len(labels) == 1:
            return Node(paths[labels[0]], labels, {})
        while len({closed[label][depth] for label in labels}) == 1:
            depth += 1
        groups = defaultdict(list)
        for label in labels:
            groups[closed[label][depth]].append(label)
        return Node(paths[labels[0]][:depth], labels, {token: node(own, depth + 1) for token, own in groups.items()})

    return node(list(range(len(paths))), 0)


async def rank_labels(root: Node, score: Score) -> Ranking:
    """The best label is exact. Those below a fork that was left closed share its mass equally."""
    frontier = [_Branch(root, 0.0, 0.0)]
    while True:
        # No label below a fork can beat a leaf that is heavier. The first label wins a tie.
        heaviest = max(frontier, key=lambda branch: (branch.log_mass, -branch.node.labels[0]))
        to_open = []
        closed = []
        for branch in frontier:
            matters = branch is heaviest or math.exp(branch.log_mass) > TOLERANCE
            if branch.node.children and matters:
                to_open.append(branch)
            else:
                closed.append(branch)
        if not to_open:
            break
        opened = await together([_open(branch, score) for branch in to_open])
        frontier = closed + [child for children in opened for child in children]

    probabilities = [0.0] * len(root.labels)
    for node, log_mass, _ in frontier:
        for label in node.labels:
            probabilities[label] = math.exp(log_mass) / len(node.labels)
    return Ranking(heaviest.node.labels[0], probabilities, min(1.0, math.exp(heaviest.unscaled)))


async def _open(fork: _Branch, score: Score) -> list[_Branch]:
    logprobs = await score(fork.node.path, list(fork.node.children))
    total = log_sum_exp(logprobs)
    return [
        _Branch(child, fork.log_mass + (logprob - total), fork.unscaled + logprob)
        for child, logprob in zip(fork.node.children.values(), logprobs, strict=True)
    ]


def log_sum_exp(values: Sequence[float]) -> float:
    peak = max(values)
    return peak + math.log(math.fsum(math.exp(value - peak) for value in values))
