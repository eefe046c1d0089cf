"""What the contract's tests, with their small vocabulary and uniform batches, leave out."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from headrace.backends.interface import NO_TOKEN, Draw
from headrace.backends.torch.sampler import Sample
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
    pending = Sample(logits.to(device), draws)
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
        Sample(torch.empty((len(EVERY_KIND), 50), device="meta"), EVERY_KIND)
    assert copied == [True] * 4
