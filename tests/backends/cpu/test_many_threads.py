"""One stream at 8,000 tokens, on a layer of a 7B model: its step spreads over 64 threads, and keeps its bits."""

from dataclasses import replace
from unittest import mock

import pytest

from benchmarks.gpu.setting import QWEN2_7B
from headrace.backends.cpu import kernels
from headrace.sampling import SamplingParams
from tests.support.backends.long_streams import chunks_after_context, noise_backend, traced_jobs

CONTEXT = 8000
ONE_LAYER = QWEN2_7B | {"num_hidden_layers": 1, "vocab_size": 8192, "max_position_embeddings": 8192}
# Of each operation, the jobs that read a matrix or the context.
LARGE_JOBS = {"qkv": 1, "attend": 1, "output": 1, "mlp": 2, "logits": 1}
# These read no matrix and no context, only one row. benchmarks/threads.py measures their shares of a step.
SMALL_OPERATIONS = {"prepare_caches", "embed", "rope", "store_kv", "keep_rows", "sample"}


@pytest.fixture(scope="module")
def backend():
    return noise_backend(ONE_LAYER)


@pytest.fixture(scope="module")
def chunks(backend):
    return chunks_after_context(backend, 1, CONTEXT, 1, SamplingParams(temperature=1, top_p=0.9))


def test_every_operation_that_reads_weights_or_the_context_has_a_task_for_each_thread(backend, chunks):
    jobs = traced_jobs(backend, chunks, threads=64)
    assert jobs.keys() - SMALL_OPERATIONS == LARGE_JOBS.keys()
    for name, count in LARGE_JOBS.items():
        tasks = [job.tasks for job in jobs[name]]
        assert sum(each >= 64 for each in tasks) >= count, f"{name} has jobs of {tasks} tasks"


def test_the_bits_are_the_same_with_1_2_and_64_threads(backend, chunks):
    def results(threads):
        backend.step([], [replace(chunks[0], tokens=[threads])])  # so that no buffer already holds the right values
        with mock.patch.object(backend, "pool", kernels.ThreadPool(threads)):
            (drawn,) = backend.step([], chunks)
            logits = backend.program.head.logits(backend.pool, 0, 1).array()[0]
        assert logits.std() > 0.1  # which is false of NaN too
        return drawn.token, logits.tobytes()

    assert results(1) == results(2) == results(64)
