"""Steps that replay graphs on a GPU, and steps that are too large to."""

import warnings

import numpy as np
import pytest
import torch

from benchmarks.gpu.setting import GPTQ_INT4, QWEN2_7B
from headrace.backends.interface import NO_TOKEN, Chunk, Draw, PageCopy
from headrace.backends.torch.backend import TorchBackend
from headrace.backends.torch.device import claim_device
from headrace.backends.torch.memory_plan import worst_step
from headrace.backends.torch.runner import GRAPH_ROWS
from headrace.backends.torch.sharding import Rank
from headrace.config import EngineConfig
from tests.support.backends.dummy_models import dummy_model
from tests.support.backends.torch_backend import GREEDY, error_in_logits, step_logprobs, torch_backend
from tests.support.models.tiny_models import VOCAB_SIZE, reference_logits, tiny_model, write_tiny_model


def test_streams_match_transformers_as_their_number_moves_among_padded_sizes(tmp_path, device):
    backend, reference = torch_backend(write_tiny_model(tmp_path), device), tiny_model()
    prefix = np.random.default_rng(0).integers(VOCAB_SIZE, size=64).tolist()
    backend.step([], [Chunk(prefix, 0, [0, 1], [])])  # padding must leave page 0 alone
    sequences = [[*prefix, first] for first in range(9)]
    for count in (9, 8, 1, 5, 3, 2, 9):
        chunks = [
            Chunk(tokens[-1:], len(tokens) - 1, [0, 1, 20 - index], [Draw(GREEDY, 0, tokens, len(tokens), 0, 0)])
            for index, tokens in enumerate(sequences[:count])
        ]
        for tokens, drawn in zip(sequences[:count], backend.step([], chunks), strict=True):
            expected = torch.tensor(reference_logits(reference, tokens)[-1]).log_softmax(0).max()
            assert drawn.logprobs.logprob == pytest.approx(float(expected), abs=1e-4)
            tokens.append(drawn.token)


def test_a_step_that_is_too_large_for_a_graph_matches_transformers(tmp_path, device):
    backend = torch_backend(write_tiny_model(tmp_path), device, max_num_batched_tokens=2048)
    tokens = np.random.default_rng(0).integers(VOCAB_SIZE, size=2 * GRAPH_ROWS[-1]).tolist()
    assert error_in_logits(step_logprobs(backend, tokens, VOCAB_SIZE), reference_logits(tiny_model(), tokens)) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 600], ids=["graph", "large"])
def test_a_step_waits_for_the_gpu_once(tmp_path, tokens):
    backend = torch_backend(write_tiny_model(tmp_path), "cuda", max_num_batched_tokens=tokens)
    step = ([PageCopy(0, 1)], [worst_step(tokens, 5)])
    backend.step(*step)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            backend.step(*step)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(wait.message) for wait in waits) == 1


@pytest.mark.gpu
def test_a_7b_model_fills_its_share_of_the_gpu_and_its_worst_step_stays_within_it():
    config = EngineConfig(model="random", load_format="dummy", device="cuda", gpu_memory_utilization=0.8)
    device = claim_device(config, Rank())
    model = dummy_model(QWEN2_7B | GPTQ_INT4)
    torch.cuda.empty_cache()
    before, total = torch.cuda.mem_get_info()
    backend = TorchBackend(config, model, 1 << 30, lambda *_: None, device, Rank())
    drawn = backend.step([], [worst_step(backend.info.max_step_tokens, 20)])
    assert NO_TOKEN not in {each.token for each in drawn}
    assert 0.8 * total - (2 << 30) < before - torch.cuda.mem_get_info()[0] <= 0.8 * total
