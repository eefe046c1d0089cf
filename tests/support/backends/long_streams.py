"""The CPU back end at the shapes of a real model, with weights and contexts that take no time to make."""

import zlib
from unittest import mock

import numpy as np

from headrace.backends.cpu import backend as backend_module
from headrace.backends.cpu import kernels
from headrace.backends.interface import Chunk, Draw, PageCopy
from headrace.checkpoints.dummy import DummyCheckpoint
from headrace.models.load import build_model
from headrace.sampling import SamplingParams
from tests.support.backends.native import cpu_backend

GREEDY = SamplingParams(temperature=0)
COMPUTED_TOKENS = 48  # of a context; its other pages are copies
_NOISE = np.random.default_rng(0).normal(0, 0.02, 1 << 22).astype(np.float16)


class _NoiseMatrix:
    """Each run of rows is a stretch of the same noise."""

    form = "float16"

    def __init__(self, name, shape):
        self.shape = shape
        self._seed = zlib.crc32(name.encode())

    def group_index(self):
        return None

    def read(self, start, stop):
        size = (stop - start) * self.shape[1]
        first = np.random.default_rng((self._seed, start)).integers(len(_NOISE) - size)
        return _NOISE[first : first + size].reshape(stop - start, -1)


class _NoiseCheckpoint(DummyCheckpoint):
    def matrix(self, layer, outputs, inputs, transposed=False):
        return _NoiseMatrix(layer, (outputs, inputs))


def noise_backend(model_config):
    """`model_config` is what a config.json holds."""
    with mock.patch.object(backend_module, "load_configured", return_value=build_model(_NoiseCheckpoint(model_config))):
        return cpu_backend("in memory")


def chunks_after_context(backend, sequences, context, tokens, params=GREEDY):
    """Gives each sequence a context in pages of its own. Returns a step of `tokens` more of each, and a draw."""
    page_size = backend.info.page_size
    length = context + tokens
    history = [7 * position % backend.info.vocabulary_size for position in range(length)]
    pages = -(-length // page_size)
    tables = [list(range(index * pages, (index + 1) * pages)) for index in range(sequences)]

    computed = COMPUTED_TOKENS // page_size
    backend.step([], [Chunk(history[:COMPUTED_TOKENS], 0, list(range(computed)), [])])
    copies = [PageCopy(page % computed, page) for page in range(computed, sequences * pages)]
    chunks = [Chunk(history[context:], context, table, [Draw(params, 0, history, length, context)]) for table in tables]
    backend.step(copies, chunks)
    return chunks


def traced_jobs(backend, chunks, threads):
    """By operation, the jobs of a step that is cut up for that many threads and run on one."""
    pool = kernels.ThreadPool(threads)
    pool.set_tracing(True)
    with mock.patch.object(backend, "pool", pool):
        backend.step([], chunks)  # which touches the new pool's working memory
        backend.step([], chunks)
    return backend.jobs_by_op()
