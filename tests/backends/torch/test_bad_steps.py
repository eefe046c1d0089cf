"""A wrong argument is refused on the host, and the back end goes on, with one rank or several."""

from multiprocessing import Pipe

import pytest
import torch
from torch import distributed

from headrace.backends.interface import Chunk, Draw, PageCopy
from headrace.backends.torch import rank_process
from headrace.backends.torch.sharding import Rank
from headrace.errors import ConfigError
from headrace.sampling import SamplingParams
from tests.support.backends.torch_backend import GREEDY, torch_backend
from tests.support.models.tiny_models import VOCAB_SIZE, reference_logits, tiny_model, write_tiny_model

TOKENS = [5, 6, 7]
PENALTY = SamplingParams(temperature=0, repetition_penalty=1.001)


def drawing(params=GREEDY, history=TOKENS, position=3, **fields):
    return Chunk(TOKENS, 0, [0], [Draw(params, 0, history, position, 3, **fields)])


BAD_STEPS = {
    "token too high": ([], Chunk([VOCAB_SIZE], 0, [0], [])),
    "token beyond 32 bits": ([], Chunk([2**40], 0, [0], [])),
    "negative token": ([], Chunk([-1], 0, [0], [])),
    "text for a token": ([], Chunk(["a"], 0, [0], [])),
    "no tokens": ([], Chunk([], 0, [0], [])),
    "page too high": ([], Chunk(TOKENS, 0, [10**6], [])),
    "too few pages": ([], Chunk(TOKENS, 31, [0], [])),
    "copy from nowhere": ([PageCopy(10**6, 0)], drawing()),
    "draw outside its chunk": ([], drawing(position=9)),
    "bias": ([], drawing(SamplingParams(logit_bias={VOCAB_SIZE: 1.0}))),
    "history": ([], drawing(PENALTY, history=[5, VOCAB_SIZE, 7])),
    "candidate": ([], drawing(logprobs=0, candidates=[VOCAB_SIZE])),
    "given token": ([], drawing(given=VOCAB_SIZE)),
    "negative logprobs": ([], drawing(logprobs=-1)),
    "only drafted tokens": ([], Chunk(TOKENS, 0, [0], [], drafted=3)),
    "too many hidden states": ([], Chunk(TOKENS, 0, [0], [], hidden_rows=4)),
    "copy in a pool that is not there": ([PageCopy(0, 1, of_window=True)], drawing()),
}


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_bad_step_is_refused_and_the_next_is_answered(tmp_path, device, ranks):
    if device == "cuda" and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    backend = torch_backend(write_tiny_model(tmp_path), device, tensor_parallel_size=ranks)
    expected = reference_logits(tiny_model(), TOKENS)[-1].argmax()
    try:
        for name, (copies, chunk) in BAD_STEPS.items():
            with pytest.raises(ValueError):
                backend.step(copies, [drawing(PENALTY), chunk])
                pytest.fail(f"{name} was accepted")
            assert backend.step([], [drawing(PENALTY)])[0].token == expected, name
    finally:
        if ranks > 1:
            backend.close()


def try_link(pipe=None):
    rank_process._try_link(pipe, Rank(1, 2), torch.device("cpu"))


def test_a_link_that_hangs_is_reported_while_it_hangs(monkeypatch):
    ours, theirs = Pipe()
    reports = []

    def hang_until_reported(ones):
        reports.append(ours.recv())
        ones += 1

    monkeypatch.setattr(rank_process, "FIRST_SUM_SECONDS", 0)
    monkeypatch.setattr(distributed, "all_reduce", hang_until_reported)
    try_link(theirs)
    assert isinstance(reports[0], ConfigError)
    assert "did not end" in str(reports[0]) and "NCCL_P2P_DISABLE" in str(reports[0])


def fail_as_nccl(ones):
    raise distributed.DistBackendError("unhandled system\nerror")


@pytest.mark.parametrize(("all_reduce", "cause"), [(fail_as_nccl, "unhandled system error"), (len, "gave 1, not 2")])
def test_a_link_that_fails_names_what_to_try(monkeypatch, all_reduce, cause):
    monkeypatch.setattr(distributed, "all_reduce", all_reduce)
    with pytest.raises(ConfigError, match=f"{cause}.*NCCL_P2P_DISABLE.*NCCL_DEBUG"):
        try_link(Pipe()[0])
