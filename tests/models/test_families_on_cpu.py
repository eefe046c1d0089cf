"""Each family on the CPU back end: close to transformers, and the same bits however its tokens are batched."""

import numpy as np
import pytest

from headrace import LLM, SamplingParams
from headrace.models.load import load_model
from tests.support.backends.native import Track, backend_logits, cpu_backend, step_logits
from tests.support.models.checkpoint_tools import relative_error
from tests.support.models.families import FAMILIES, TOKENS
from tests.support.models.interpreter import interpreted_logits
from tests.support.models.q8_0 import RoundingAsQ8

FLOAT_TOLERANCE = 2e-3  # the relative error in the logits; keys and values are rounded to 16 bits
# Times Q8_0's error. Its short groups do best on normal weights; real models are held to a tighter bound elsewhere.
ROUNDING_ALLOWANCE = 1.75

each_family = pytest.mark.parametrize("name", FAMILIES)


def typical_error(actual, expected):
    """The median of the rows' relative errors. In a few rows, rounding chooses another expert."""
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return float(np.median(errors))


def small_backend(folder, **config):
    return cpu_backend(folder, max_model_len=128, kv_cache_memory_bytes=16 << 20, threads=1, **config)


@each_family
def test_exact_weights_give_transformers_logits(written, name):
    folder, expected = written(name)
    assert (
        relative_error(backend_logits(small_backend(folder, quantization="none"), TOKENS), expected) < FLOAT_TOLERANCE
    )


@each_family
def test_int8_loses_little_more_than_q8_0(written, name):
    folder, expected = written(name)
    with RoundingAsQ8():
        theirs = typical_error(interpreted_logits(load_model(folder), TOKENS), expected)
    assert typical_error(backend_logits(small_backend(folder), TOKENS), expected) < ROUNDING_ALLOWANCE * theirs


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


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "qwen3_5_moe" else pytest.mark.full) for name in FAMILIES]
)
def test_a_served_model_answers_the_same_from_its_prefix_cache(written, name):
    folder, expected = written(name)
    params = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True, logprobs=3)
    prompt = {"prompt_token_ids": TOKENS}
    llm = LLM(str(folder), backend="cpu", quantization="none", threads=1, kv_cache_memory_bytes=32 << 20)
    try:
        cold, _, warm = (
            llm.generate([prompt], params)[0] for _ in range(3)
        )  # the second may be what leaves a snapshot
    finally:
        llm.shutdown()
    assert cold.outputs[0].token_ids[0] == expected[-1].argmax()
    assert cold.num_cached_tokens == 0 and warm.num_cached_tokens == len(TOKENS) - 1
    assert (warm.outputs[0].token_ids, warm.outputs[0].logprobs) == (
        cold.outputs[0].token_ids,
        cold.outputs[0].logprobs,
    )
