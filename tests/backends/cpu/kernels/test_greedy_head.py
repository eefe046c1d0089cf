"""The most likely tokens, found without rows of logits, against those that the sampler finds in such rows."""

import numpy as np
import pytest

from headrace.backends.cpu import kernels
from headrace.backends.interface import NO_TOKEN
from tests.support.backends.matrices import MemoryMatrix, buffer_of, loaded, stored_matrix

pytestmark = pytest.mark.usefixtures("instruction_set")

TOKENS, WIDTH, ROWS = 1300, 96, 37


def both_ways(matrix, states, vocabulary=TOKENS, bias=(), keep_floats=True):
    """The first row of `states` is left out."""
    rows = len(states) - 1
    logits = kernels.Buffer(rows, TOKENS)
    packed = loaded([matrix], keep_floats)[matrix]
    source = kernels.RowSource(buffer_of(states))
    projections = kernels.Projections([kernels.Projection(packed.native, kernels.RowSink(logits, 0.5), bias)])
    head = kernels.Linear(source, projections)
    pool = kernels.ThreadPool(2)
    head.apply(pool, 1, rows)
    sampled = kernels.sample(pool, logits, vocabulary, [kernels.Draw()] * rows)
    return kernels.GreedyHead(head).tokens(pool, 1, rows, vocabulary), [each.token for each in sampled]


@pytest.mark.parametrize("vocabulary", [1, 513, 1024, TOKENS])
@pytest.mark.parametrize("form", ["int8", "bfloat16", "q4_k", "q8_0"])
def test_the_tokens_are_those_of_the_whole_logits(form, vocabulary):
    rng = np.random.default_rng(0)
    matrix = stored_matrix(form, (TOKENS, WIDTH), rng)
    bias = rng.normal(-50, 0.5, TOKENS).tolist()  # so that padding, which is 0, would win
    tokens, expected = both_ways(matrix, rng.standard_normal((ROWS, WIDTH)), vocabulary, bias, form != "int8")
    assert tokens == expected


def test_ties_go_to_the_lowest_id_and_a_logit_that_is_not_finite_leaves_no_token():
    weights = np.zeros((TOKENS, WIDTH), np.float32)
    weights[[1200, 700, 701], 0] = 1
    weights[600, 1] = -1e30
    states = np.zeros((5, WIDTH))
    states[1:, 0] = 1
    states[2, 1] = 1e30  # only token 600 overflows
    states[3, 5] = np.nan
    states[4, 0] = -1
    tokens, expected = both_ways(MemoryMatrix(weights.shape, "float32", weights), states)
    assert tokens == expected == [700, NO_TOKEN, NO_TOKEN, 0]


@pytest.mark.parametrize(
    "setting",
    [{"temperature": 0.5}, {"logprobs": 0}, {"given": 0}, {"bias": [(0, 1.0)]}, {"history": [0]}, {"banned": [0]}],
    ids=str,
)
def test_one_draw_that_asks_for_more_needs_the_logits(setting):
    draws = [kernels.Draw(), kernels.Draw()]
    assert kernels.are_plain_greedy(draws)
    setattr(draws[1], *next(iter(setting.items())))
    assert not kernels.are_plain_greedy(draws)
