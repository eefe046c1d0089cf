"""Drives the CPU back end directly, with no engine.

The kernels are imported late, as the GPU tests are collected where they have not been built.
"""

import numpy as np

from headrace.backends.interface import Chunk
from headrace.config import EngineConfig


def cpu_backend(path, tokenizer_size=1 << 30, **config):
    from headrace.backends.cpu.backend import CpuBackend

    return CpuBackend(EngineConfig(model=str(path), **config), str(path), tokenizer_size, lambda done, total: None)


def backend_logits(backend, token_ids):
    """float32 [tokens, vocabulary]."""
    from headrace.backends.cpu.program import LOGIT_ROWS

    info, rows = backend.info, []
    pages = list(range(-(-len(token_ids) // info.page_size)))
    step = min(LOGIT_ROWS, info.max_step_tokens)
    for start in range(0, len(token_ids), step):
        tokens = list(token_ids[start : start + step])
        batch = backend.program.batch_of([Chunk(tokens, start, pages, [None] * len(tokens))])
        backend.program.run(backend.pool, batch)
        rows.append(backend.program.logits(backend.pool, 0, len(tokens)).array()[: len(tokens)].copy())
    return np.concatenate(rows)


def model_logits(path, token_ids, **config):
    return backend_logits(cpu_backend(path, **config), token_ids)
