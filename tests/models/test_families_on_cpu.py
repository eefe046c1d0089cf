"""Each family on the CPU back end: close to transformers, and the same bits however its tokens are batched."""

import numpy as np
import pytest

from tests.support.backends.native import Track, backend_logits, cpu_backend, step_logits
from tests.support.models.checkpoint_tools import relative_error
from tests.support.models.families import FAMILIES, TOKENS

# Relative errors in the logits. Keys and values are rounded to 16 bits, and activations to 8 before quantised weights.
FLOAT_TOLERANCE = 2e-3
QUANTIZED_TOLERANCE = 5e-2

each_family = pytest.mark.parametrize("name", FAMILIES)


def typical_error(actual, expected):
    """The relative error that nine rows in ten stay under. In the others, rounding may have chosen another expert."""
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return float(np.quantile(errors, 0.9))


def small_backend(folder, **config):
    return cpu_backend(folder, max_model_len=128, kv_cache_memory_bytes=16 << 20, threads=1, **config)


@each_family
def test_exact_weights_give_transformers_logits(written, name):
    folder, expected = written(name)
    assert relative_error(backend_logits(small_backend(folder, quantization="none"), TOKENS), expected) < FLOAT_TOLERANCE


@each_family
def test_int8_stays_close(written, name):
    folder, expected = written(name)
    assert typical_error(backend_logits(small_backend(folder), TOKENS), expected) < QUANTIZED_TOLERANCE


@each_family
@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_logits_are_the_same_alone_in_chunks_and_in_a_crowd(written, name, quantization):
    backend = small_backend(written(name).folder, quantization=quantization)
    alone = backend_logits(backend, TOKENS)

    ours = Track(backend, TOKENS)
    others = [Track(backend, TOKENS[::-1], place=1), Track(backend, TOKENS[5:] + TOKENS[:5], place=2)]
    rows = []
    for size in (1, 17, 2, 1, 23, 7, 1, 18):
        chunks = [others[0].next_chunk(3), ours.next_chunk(size), others[1].next_chunk(1)]
        rows.append(step_logits(backend, chunks)[3:-1])
    np.testing.assert_array_equal(np.concatenate(rows), alone)
