"""Drives the CPU back end directly, with no engine.

The kernels are imported late, as the GPU tests are collected where they have not been built.
"""

import numpy as np

from headrace.backends.interface import Chunk, StateMove
from headrace.config import EngineConfig


def cpu_backend(path, tokenizer_size=1 << 30, **config):
    from headrace.backends.cpu.backend import CpuBackend

    return CpuBackend(EngineConfig(model=str(path), **config), str(path), tokenizer_size, lambda done, total: None)


class Track:
    """Cuts a sequence into chunks. Sequences of up to `len(token_ids)` tokens at other places share no memory."""

    def __init__(self, backend, token_ids, place=0):
        info = backend.info
        count = -(-len(token_ids) // info.page_size)
        self._tokens = list(token_ids)
        self._pages = list(range(place * count, (place + 1) * count))
        self._window_pages = self._pages if info.window else ()
        self._slot = place if info.state_count else None
        self._done = 0

    def next_chunk(self, size):
        start = self._done
        tokens = self._tokens[start : start + size]
        self._done += len(tokens)
        states = None if self._slot is None else StateMove(self._slot if start else None, self._slot)
        return Chunk(tokens, start, self._pages, [None] * len(tokens), window_pages=self._window_pages, states=states)


def step_logits(backend, chunks):
    """Of all the chunks' tokens, which are at most LOGIT_ROWS."""
    count = sum(len(chunk.tokens) for chunk in chunks)
    backend.program.run(backend.pool, backend.program.batch_of(chunks))
    return backend.program.head.logits(backend.pool, 0, count).array()[:count].copy()


def backend_logits(backend, token_ids):
    """float32 [tokens, vocabulary]."""
    from headrace.backends.cpu.head import LOGIT_ROWS

    track = Track(backend, token_ids)
    step = min(LOGIT_ROWS, backend.info.max_step_tokens)
    return np.concatenate([step_logits(backend, [track.next_chunk(step)]) for _ in range(0, len(token_ids), step)])


def model_logits(path, token_ids, **config):
    return backend_logits(cpu_backend(path, **config), token_ids)
