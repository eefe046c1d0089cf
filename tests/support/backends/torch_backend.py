"""Drives the PyTorch back end directly, with no engine."""

from itertools import pairwise

import numpy as np

from headrace.backends.interface import Chunk, Draw
from headrace.backends.load import load_backend
from headrace.config import EngineConfig
from headrace.sampling import SamplingParams

GREEDY = SamplingParams(temperature=0)


def torch_backend(path, device="cpu", **settings):
    defaults = {"backend": "torch", "device": device, "threads": 1, "kv_cache_memory_bytes": 1 << 24}
    defaults["max_num_batched_tokens"] = 128  # fewer graphs to capture
    return load_backend(EngineConfig(model=str(path), **defaults | settings), str(path), 1 << 30, lambda *_: None)


def step_logprobs(backend, tokens, vocabulary, streamed=3):
    """[tokens, vocabulary]. The first tokens are a prompt in two chunks, and the last `streamed` come one by one."""
    pages = list(range(-(-len(tokens) // backend.info.page_size)))[::-1]
    cuts, rows = [0, len(tokens) // 3, *range(len(tokens) - streamed, len(tokens) + 1)], []
    for start, end in pairwise(cuts):
        positions = range(start + 1, end + 1)
        draws = [Draw(GREEDY, 0, tokens, at, len(tokens), logprobs=0, candidates=range(vocabulary)) for at in positions]
        rows += [
            drawn.logprobs.top_logprobs for drawn in backend.step([], [Chunk(tokens[start:end], start, pages, draws)])
        ]
    return np.array(rows)


def error_in_logits(logprobs, logits):
    """Relative. Each row's mean is taken out, as log probabilities do not show it."""
    actual, expected = (rows - rows.mean(axis=1, keepdims=True) for rows in (logprobs, logits))
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
