"""The sampler's vector passes on odd widths. What the settings mean is checked in test_contract.py."""

import numpy as np
import pytest

from headrace.backends.cpu import kernels
from headrace.backends.interface import NO_TOKEN

pytestmark = pytest.mark.usefixtures("instruction_set")


def sample(logits, count=1, allowed=None, **settings):
    buffer, draws = kernels.Buffer(count, len(logits)), [kernels.Draw() for _ in range(count)]
    buffer.array()[:] = logits
    for seed, draw in enumerate(draws):
        for name, value in {"seed": seed, **settings}.items():
            setattr(draw, name, value)
        if allowed is not None:
            draw.allow(sum(1 << token for token in allowed).to_bytes(-(-len(logits) // 8), "little"))
    return kernels.sample(kernels.ThreadPool(2), buffer, len(logits), draws)


@pytest.mark.parametrize("width", [1, 5, 64, 1031, 49152])
def test_greedy_tokens_and_logprobs_match_numpy(width):
    logits = (np.random.default_rng(width).standard_normal(width) * 5 - 30).astype(np.float32)
    expected, order = logits - np.logaddexp.reduce(logits.astype(float)), np.argsort(-logits)
    (drawn,) = sample(logits, logprobs=20)
    assert (drawn.token, drawn.rank, drawn.top_ids) == (order[0], 1, order[:20].tolist())
    np.testing.assert_allclose(drawn.top_logprobs, expected[order[:20]], atol=2e-6)
    assert sample(logits, logprobs=0, given=int(order[-1]))[0].rank == width


def test_ties_go_to_the_lowest_id():
    (drawn,) = sample(np.where(np.arange(100) % 30 == 7, 1, 0), logprobs=3)
    assert (drawn.token, drawn.top_ids) == (7, [7, 37, 67])


@pytest.mark.parametrize("settings,shares", [({}, [0.5, 0.3, 0.15, 0.05]), ({"top_p": 0.7}, [0.625, 0.375, 0, 0])])
def test_random_draws_reach_every_part_of_a_long_row(settings, shares):
    logits, tokens = np.full(1031, -200.0), [1030, 0, 511, 512]
    logits[tokens] = np.log([0.5, 0.3, 0.15, 0.05])
    counts = np.bincount([each.token for each in sample(logits, 4000, temperature=1.0, **settings)], minlength=1031)
    assert counts[tokens].sum() == 4000
    np.testing.assert_allclose(counts[tokens] / 4000, shares, atol=0.025)


def test_only_allowed_tokens_are_drawn():
    allowed = {0, 3, 4, 15, 16, 77, 130}
    assert {each.token for each in sample(np.zeros(131), 300, allowed, temperature=1.0)} == allowed


@pytest.mark.parametrize("settings", [{"temperature": 1e-30}, {"top_p": 1e-40}, {"min_p": 1.0}, {"top_k": 1}], ids=str)
def test_extreme_settings_come_down_to_greedy(settings):
    assert {each.token for each in sample(np.arange(70) % 67 / 50, 50, **{"temperature": 1.0, **settings})} == {66}


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_logit_that_is_not_finite_fails_the_draw(value, temperature):
    logits = np.zeros(131)
    logits[129] = value
    assert sample(logits, temperature=temperature, logprobs=2)[0].token == NO_TOKEN


@pytest.mark.parametrize(
    "settings", [{"given": 5}, {"bias": [(-1, 1.0)]}, {"history": [5]}, {"banned": [5]}, {"candidates": [5]}], ids=str
)
def test_tokens_outside_the_vocabulary_are_refused(settings):
    with pytest.raises(ValueError, match="not there"):
        sample(np.zeros(5), **settings)
