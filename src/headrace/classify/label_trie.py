"""Finds the most probable of some labels, asking the model only where their tokens part.

At each such fork, the tokens that lead on to a label are normalised to sum to 1. A label's probability is the
product along its way: the chance that sampling, if it could write nothing but labels, would write this one.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

END = -1  # stands for the model's end tokens, and closes every label

# Given the tokens so far and some that may follow, the model's log probability of each.
Score = Callable[[list[int], list[int]], Awaitable[list[float]]]


class Node(NamedTuple):
    """A fork, or a leaf with one label."""

    path: list[int]
    labels: list[int]  # the indexes of those below
    children: dict[int, "Node"]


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
    """Expand the heaviest node until that is a leaf: no label below a lighter one can beat it.

    The labels below a node that was left unexpanded share its mass equally.
    """
    frontier = [(0.0, 0, 0.0, root)]  # -log mass, first label (to break ties), log mass before normalising, node
    while frontier[0][-1].children:
        cost, _, raw, node = heapq.heappop(frontier)
        logprobs = await score(node.path, list(node.children))
        total = log_sum_exp(logprobs)
        for child, logprob in zip(node.children.values(), logprobs, strict=True):
            heapq.heappush(frontier, (cost + (total - logprob), child.labels[0], raw + logprob, child))
    probabilities = [0.0] * len(root.labels)
    for cost, _, _, node in frontier:
        for label in node.labels:
            probabilities[label] = math.exp(-cost) / len(node.labels)
    _, best, raw, _ = frontier[0]
    return Ranking(best, probabilities, min(1.0, math.exp(raw)))


def log_sum_exp(values: Sequence[float]) -> float:
    peak = max(values)
    return peak + math.log(math.fsum(math.exp(value - peak) for value in values))
