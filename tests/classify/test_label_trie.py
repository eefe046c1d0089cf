import asyncio
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.classify.label_trie import END, build_trie, rank_labels

label_paths = st.lists(st.lists(st.integers(0, 2), max_size=5).map(tuple), min_size=2, max_size=30, unique=True)


def logprob(seed, path, token):
    return random.Random(f"{seed} {list(path)} {token}").uniform(-6, -1.5)


def probability(seed, paths, label):
    """By the definition, token by token."""
    product = 1.0
    for depth, token in enumerate([*label, END]):
        rivals = {[*path, END][depth] for path in paths if path[:depth] == label[:depth]}
        weights = {rival: math.exp(logprob(seed, label[:depth], rival)) for rival in rivals}
        product *= weights[token] / sum(weights.values())
    return product


def rank(paths, score):
    asked = []

    async def ask(path, tokens):
        asked.append(path)
        return [score(path, token) for token in tokens]

    return asyncio.run(rank_labels(build_trie([list(path) for path in paths]), ask)), asked


@given(label_paths, st.integers(0, 1000))
def test_the_chosen_label_is_the_exact_best_and_the_total_is_one(paths, seed):
    (best, probabilities, confidence), _ = rank(paths, lambda path, token: logprob(seed, path, token))
    exact = [probability(seed, paths, label) for label in paths]
    assert exact[best] == max(exact) == pytest.approx(probabilities[best])
    assert sum(probabilities) == pytest.approx(1) and max(probabilities) == probabilities[best] >= confidence > 0


@given(label_paths, st.integers(0, 1000))
def test_every_probability_is_within_a_hundredth_of_a_full_expansion(paths, seed):
    (_, probabilities, _), _ = rank(paths, lambda path, token: logprob(seed, path, token))
    assert probabilities == pytest.approx([probability(seed, paths, label) for label in paths], abs=0.01)


def test_a_fork_that_holds_under_a_hundredth_stays_closed_and_its_labels_share_its_mass():
    paths = [(1, 5, 5, 1), (1, 5, 5, 2, 9, 9), (3, 1), (3, 3), (3, 4)]
    chances = {1: 0.4, 2: 0.1, 3: 0.4 * 0.009 / 0.991}
    (best, probabilities, confidence), asked = rank(paths, lambda path, token: math.log(chances[token]))
    assert asked == [[], [1, 5, 5]] and best == 0 and confidence == pytest.approx(0.16)
    assert probabilities == pytest.approx([0.991 * 0.8, 0.991 * 0.2, 0.003, 0.003, 0.003])


def test_the_best_label_is_exact_even_if_no_branch_holds_a_hundredth():
    paths = [(first, second) for first in range(120) for second in (0, 1)]
    (best, _, _), _ = rank(paths, lambda path, token: -9.0 if (path, token) == ([77], 0) else -1.0)
    assert paths[best] == (77, 1)
