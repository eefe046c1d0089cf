"""The Triton-language kernels against plain PyTorch.

Triton chooses its interpreter when it is imported, so test_kernels.py runs this file in a process of its own.
"""

import os

import numpy as np
import pytest
import torch

from headrace.backends.interface import Chunk
from headrace.backends.torch import transformer
from headrace.backends.torch.batch import PAGE_SIZE, Tiling, plan_step
from headrace.backends.torch.kernels import Norm, fused, plain, product
from headrace.backends.torch.packing import plan_packing
from headrace.backends.torch.weights import PackedWeight
from headrace.checkpoints.weights import Factor, FactorForm, QuantizedForm, QuantizedRows

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}


@pytest.fixture(
    params=list(TOLERANCE)[: 2 if INTERPRETED else 3], ids=str
)  # the interpreter has no bfloat16 arithmetic
def dtype(request):
    torch.manual_seed(0)
    return request.param


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_close(actual, expected):
    tolerance = TOLERANCE[expected.dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def chunk(start, count, pages):
    return Chunk([0] * count, start, list(pages), [])


def batch_of(chunks, heads, kv_heads, padded_rows=None):
    plan = plan_step(chunks, Tiling.of(heads, kv_heads, 128), padded_rows)
    return plan.batch(torch.from_numpy(plan.indices).to(DEVICE))


STREAMS = [
    chunk(0, 1, [30]),
    chunk(300, 1, [*range(9), 20]),  # these three share a prefix that is long enough to cut
    chunk(288, 1, [*range(9), 21]),
    chunk(330, 1, [*range(9), 22, 23]),
    chunk(31, 1, [24]),
]
MIXED = [chunk(70, 37, [0, 1, 25, 26]), *STREAMS, chunk(0, 5, [27])]


@pytest.mark.parametrize("width", [72, 1100])
def test_add_norm(dtype, width):
    residual, delta, norm = random(3, width), random(3, width, dtype=dtype), Norm(random(width), 0.01)
    expected = residual.clone()
    assert_close(fused.add_norm(residual, delta, norm), plain.add_norm(expected, delta, norm))
    assert_close(residual, expected)


def test_gated_silu(dtype):
    gate_up = random(3, 2200, dtype=dtype)
    assert_close(fused.gated_silu(gate_up), plain.gated_silu(gate_up))


@pytest.mark.parametrize(("heads", "kv_heads", "size", "normed"), [(14, 2, 48, True), (2, 2, 32, False)])
def test_rotate_and_store_writes_only_the_rows_own_slots(dtype, heads, kv_heads, size, normed):
    batch = batch_of(STREAMS, heads, kv_heads, 8)
    qkv, turns = random(8, (heads + 2 * kv_heads) * size, dtype=dtype), random(8, size)
    norms = [Norm(random(size), eps) if normed else None for eps in (0.01, 0.1)]
    cache = random(2, 32, kv_heads, PAGE_SIZE, size, dtype=dtype)
    expected = cache.clone()
    queries = fused.rotate_and_store(qkv, turns, *norms, cache, batch)
    assert_close(queries, plain.rotate_and_store(qkv, turns, *norms, expected, batch))
    assert_close(cache, expected)


@pytest.mark.parametrize(
    ("chunks", "padded_rows", "heads", "kv_heads", "size", "window"),
    [
        pytest.param(MIXED, None, 14, 2, 48, None, id="mixed"),
        pytest.param(MIXED, None, 4, 1, 32, 20, id="window"),
        pytest.param(MIXED, None, 1, 1, 8, None, id="one small head"),
        pytest.param(STREAMS, 8, 8, 1, 128, None, id="padded streams"),
    ],
)
def test_attend_reads_only_what_has_been_written(dtype, chunks, padded_rows, heads, kv_heads, size, window):
    batch = batch_of(chunks, heads, kv_heads, padded_rows)
    cache = torch.full((2, 32, kv_heads, PAGE_SIZE, size), torch.nan, dtype=dtype, device=DEVICE)
    for each in chunks:
        for index, page in enumerate(each.pages):
            cache[:, page, :, : each.start + len(each.tokens) - index * PAGE_SIZE].normal_()
    queries = 2 * random(len(batch.tokens), heads, size, dtype=dtype)
    expected = plain.attend(queries, cache, batch, window)
    assert expected.isfinite().all()
    assert_close(fused.attend(queries, cache, batch, window), expected)


def test_copy_pages_copies_in_order(dtype):
    cache = random(2, 2, 6, 3, PAGE_SIZE, 16, dtype=dtype)
    expected = cache.clone()
    copies = torch.tensor([[0, 0], [0, 1], [1, 2], [5, 0]], dtype=torch.int32, device=DEVICE)
    fused.copy_pages(cache, copies)
    plain.copy_pages(expected, copies)
    assert torch.equal(cache, expected)


@pytest.mark.parametrize("programs", [1, 512], ids=["whole", "split"])
@pytest.mark.parametrize(
    ("rows", "inputs", "bits", "group_size", "asymmetric", "scattered"),
    [
        (1, 384, 4, 128, False, False),
        (20, 200, 4, 32, True, False),
        (140, 256, 4, 48, True, True),
        (3, 272, 8, 16, False, False),
        (80, 256, 4, 128, False, False),
        (200, 200, 4, 32, True, True),
        (200, 272, 8, 16, False, False),
    ],
)
def test_packed_product(monkeypatch, dtype, programs, rows, inputs, bits, group_size, asymmetric, scattered):
    for blocks in ("FEW_ROWS", "MANY_ROWS"):
        monkeypatch.setattr(product, blocks, getattr(product, blocks)._replace(programs=programs))
    if programs > 1:
        monkeypatch.setattr(product, "SLAB_BYTES", 1)
    outputs = 136
    numbers = np.random.default_rng(0)
    offset = FactorForm("float16", has_multiplier=True) if asymmetric else None
    form = QuantizedForm(bits, 1 << (bits - 1), group_size, FactorForm("float16"), offset)
    groups = (numbers.permutation(inputs) if scattered else np.arange(inputs)) // group_size
    scales = (numbers.uniform(1, 2, (outputs, groups.max() + 1)) / form.zero / inputs**0.5).astype(np.float16)
    offsets = Factor(scales, numbers.integers(-8, 8, scales.shape, np.int8)) if asymmetric else None
    bias = random(outputs, dtype=dtype) if asymmetric else None
    weight = PackedWeight(outputs, plan_packing(form, groups), bias, DEVICE)
    weight.write(0, QuantizedRows(numbers.integers(0, 1 << bits, (outputs, inputs), np.uint8), Factor(scales), offsets))

    x = random(rows, inputs, dtype=dtype)
    assert_close(fused.packed_product(x, weight), plain.packed_product(x, weight))


def test_a_whole_gptq_model_matches_transformers(monkeypatch, tmp_path):
    from tests.support.backends.torch_backend import error_in_logits, step_logprobs, torch_backend
    from tests.support.models.quantized_models import write_gptq
    from tests.support.models.tiny_models import VOCAB_SIZE, reference_logits, tiny_model

    monkeypatch.setattr(transformer, "kernels_for", lambda device: fused)
    reference, tokens = tiny_model("qwen2"), list(range(3, 43))
    backend = torch_backend(write_gptq(tmp_path, reference, sym=False, desc_act=True), DEVICE.type)
    logprobs = step_logprobs(backend, tokens, VOCAB_SIZE, streamed=1)
    assert error_in_logits(logprobs, reference_logits(reference, tokens)) < 3e-5
