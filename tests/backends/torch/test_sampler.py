"""What the contract's tests, with their small vocabulary and uniform batches, leave out."""

from collections import Counter

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from headrace.backends.interface import NO_TOKEN, Draw
from headrace.backends.torch.adjustments import adjust
from headrace.backends.torch.sampler import Sample
from headrace.backends.torch.token_counts import TokenCounts
from headrace.sampling import SamplingParams

HISTORY = [5, 6, 7, 7]


def draw(seed=0, logprobs=None, fields=None, **settings):
    return Draw(SamplingParams(**settings), seed, HISTORY, len(HISTORY), 2, logprobs, **fields or {})


EVERY_KIND = [
    draw(temperature=0),
    draw(1),
    draw(2, logprobs=3, top_k=5),
    draw(3, top_p=0.3, min_p=0.01),
    draw(4, logit_bias={9: 4.0, 11: -100.0}),
    draw(5, logprobs=0, repetition_penalty=1.5, presence_penalty=1.0),
    draw(6, fields={"banned": [1, 10**6]}),
    draw(7, fields={"allowed": b"\x00\x0f"}),
    draw(8, logprobs=1, fields={"given": 17}),
    draw(9, logprobs=0, fields={"candidates": [4, 2, 3, 1, 0]}),
]


def sample(logits, draws, device):
    pending = Sample(logits.to(device), draws, TokenCounts())
    if device == "cuda":
        torch.cuda.synchronize()
    return pending.read()


def test_draws_of_different_kinds_do_not_disturb_each_other(device):
    logits = 3 * torch.randn((len(EVERY_KIND), 151_646), generator=torch.Generator().manual_seed(0))
    for row, each, drawn in zip(logits, EVERY_KIND, sample(logits, EVERY_KIND, device), strict=True):
        (alone,) = sample(row[None], [each], device)
        assert drawn.token == alone.token != NO_TOKEN
        if each.logprobs is not None:
            assert (drawn.logprobs.rank, drawn.logprobs.top_ids) == (alone.logprobs.rank, alone.logprobs.top_ids)
            assert drawn.logprobs.top_logprobs == pytest.approx(alone.logprobs.top_logprobs, abs=1e-4)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_fail_every_kind_of_draw(device, poison):
    logits = torch.zeros(len(EVERY_KIND), 50).index_fill(1, torch.tensor(30), poison)
    assert {drawn.token for drawn in sample(logits, EVERY_KIND, device)} == {NO_TOKEN}


@pytest.mark.parametrize("settings", [{"top_p": 1e-300}, {"top_k": 1}, {"min_p": 1.0}, {"temperature": 1e-5}], ids=str)
def test_extreme_settings_give_the_likeliest_token(device, settings):
    logits = torch.linspace(60, 61, 50).roll(8).expand(20, -1)
    assert {drawn.token for drawn in sample(logits, [draw(seed, **settings) for seed in range(20)], device)} == {7}


def test_equal_logits_go_to_the_lowest_id_first(device):
    (drawn,) = sample(torch.tensor([[0.0, 2, 1, 2, 2]]), [draw(logprobs=20, temperature=0)], device)
    assert (drawn.token, drawn.logprobs.top_ids) == (1, [1, 3, 4, 2, 0])


def test_tokens_that_tie_with_the_last_of_the_top_k_are_kept_as_transformers_keeps_them(device):
    logits = torch.zeros(1, 1500)
    logits[0, [3, 600, 700, 1499]] = 2.0
    logits[0, 9] = 2.5
    kept = transformers.TopKLogitsWarper(2)(None, logits)[0].isfinite().nonzero()[:, 0].tolist()
    drawn = sample(logits.expand(100, -1), [draw(seed, top_k=2, top_p=0.9) for seed in range(100)], device)
    assert sorted({each.token for each in drawn}) == kept


def test_only_a_draw_with_top_p_and_no_top_k_has_its_whole_row_sorted():
    ordered = Counter()

    class Orderings(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function.overloadpacket in (torch.ops.aten.sort, torch.ops.aten.topk, torch.ops.aten.cumsum):
                values = result[0] if isinstance(result, tuple) else result
                if values.shape[1] > 1000:
                    ordered[function.overloadpacket.__name__] += len(values)
            return result

    draws = [draw(top_k=20, top_p=0.8, repetition_penalty=1.05)] * 8 + [draw(), draw(min_p=0.1), draw(top_p=0.9)]
    with Orderings():
        sample(torch.randn(len(draws), 20_000), draws, "cpu")
    assert ordered == {"topk": 1, "cumsum": 1}


@given(st.lists(st.lists(st.integers(0, 9), max_size=6), min_size=1), st.integers(0, 8), st.integers(0, 5))
def test_penalties_follow_a_growing_history_and_its_window(additions, window, prompt_length):
    params = SamplingParams(repetition_penalty=1.5, frequency_penalty=0.25, presence_penalty=0.5, penalty_window=window)
    logits = torch.linspace(-2, 2, 10)[None]
    counts = TokenCounts()
    history = []
    for tokens in additions:
        history += tokens
        seen = history[-window:]
        expected = transformers.RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([seen]).long(), logits)
        for token, count in Counter(seen if window else history[prompt_length:]).items():
            expected[0, token] -= 0.25 * count + 0.5
        counts.begin_step()
        adjusted = adjust(logits, [Draw(params, 0, history, len(history), prompt_length)], counts)
        torch.testing.assert_close(adjusted, expected)


def test_a_step_reads_only_the_new_tokens_of_a_history():
    class History(list):
        tokens_read = 0

        def __getitem__(self, span):
            tokens = super().__getitem__(span)
            self.tokens_read += len(tokens)
            return tokens

    history = History(range(780))
    counts = TokenCounts()
    for token in range(3):
        history.append(token)
        history.tokens_read = 0
        counts.begin_step()
        counts.tally(Draw(SamplingParams(repetition_penalty=1.05), 0, history, len(history), 780))
    assert 0 < history.tokens_read < 5


def test_sampling_reads_nothing_back_until_its_results():
    """Meta tensors hold no values, so anything that would make the host wait for a GPU fails on them."""
    copied = []

    class Results(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._to_copy.default and args[0].is_meta and "device" in kwargs:
                copied.append(kwargs["non_blocking"])
                return torch.zeros(args[0].shape)
            return function(*args, **kwargs or {})

    with Results():
        Sample(torch.empty((len(EVERY_KIND), 50), device="meta"), EVERY_KIND, TokenCounts())
    assert copied == [True] * 4
