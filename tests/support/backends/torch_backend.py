"""Drives the PyTorch back end directly, with no engine."""

from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import pytest
import torch

from headrace.backends.interface import Chunk, Draw, StateMove
from headrace.backends.load import load_backend
from headrace.config import EngineConfig
from headrace.sampling import SamplingParams

GREEDY = SamplingParams(temperature=0)


def torch_backend(path, device="cpu", **settings):
    defaults = {"backend": "torch", "device": device, "threads": 1, "kv_cache_memory_bytes": 1 << 24}
    defaults["max_num_batched_tokens"] = 128  # fewer graphs to capture
    return load_backend(EngineConfig(model=str(path), **defaults | settings), str(path), 1 << 30, lambda *_: None)


@contextmanager
def backend_on_ranks(path, device, ranks, **settings):
    """In float32."""
    if device == "cuda" and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    backend = torch_backend(path, device, dtype="float32", tensor_parallel_size=ranks, **settings)
    try:
        yield backend
    finally:
        if ranks > 1:
            backend.close()


def packed_states(backend, inputs):
    """The hidden states of whole inputs that share one step, end to end."""
    backend.step([], [Chunk(tokens, 0, [], [], hidden_rows=len(tokens)) for tokens in inputs])
    return backend.hidden_states()


def scoring_chunk(backend, tokens, start, end, vocabulary, source=None, target=0):
    """Reports the whole distribution after each token. Window pages that it does not see are missing."""
    info = backend.info
    positions = range(start + 1, end + 1)
    draws = [Draw(GREEDY, 0, tokens, at, len(tokens), logprobs=0, candidates=range(vocabulary)) for at in positions]
    pages = list(range(-(-len(tokens) // info.page_size)))
    chunk = Chunk(tokens[start:end], start, pages[::-1], draws)
    if info.window:
        gone = max(start - info.window + 1, 0) // info.page_size
        chunk.window_pages = [-1] * gone + pages[gone:]
    if info.state_count:
        chunk.states = StateMove(source, target)
    return chunk


def step_logprobs(backend, tokens, vocabulary, streamed=3, adapter=None):
    """[tokens, vocabulary]. The first tokens are a prompt in two chunks, and the last `streamed` come one by one."""
    cuts = [0, len(tokens) // 3, *range(len(tokens) - streamed, len(tokens) + 1)]
    rows = []
    slot = None
    for start, end in pairwise(cuts):
        chunk = scoring_chunk(backend, tokens, start, end, vocabulary, source=slot, target=1 if start else 0)
        chunk.adapter = adapter
        rows += [drawn.logprobs.top_logprobs for drawn in backend.step([], [chunk])]
        slot = 1 if start else 0
    return np.array(rows)


def error_in_logits(logprobs, logits):
    """Relative. Each row's mean is taken out, as log probabilities do not show it."""
    actual, expected = (rows - rows.mean(axis=1, keepdims=True) for rows in (logprobs, logits))
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
