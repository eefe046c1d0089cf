"""The Triton-language kernels against plain PyTorch.

Triton chooses its interpreter when it is imported, so test_kernels.py runs this file in a process of its own.
"""

import os

import numpy as np
import pytest
import torch

from headrace.backends.interface import Chunk
from headrace.backends.torch import transformer
from headrace.backends.torch.batch import NO_SLOT, Layout, Move, plan_step
from headrace.backends.torch.caches import DeltaStates
from headrace.backends.torch.kernels import (
    DeltaRule,
    HeadNorms,
    Heads,
    Joint,
    Norm,
    Scoring,
    fused,
    grouped,
    plain,
    product,
)
from headrace.backends.torch.packing import plan_packing
from headrace.backends.torch.tiles import PAGE_SIZE, Sight, Tiling
from headrace.backends.torch.weights import DenseWeight, PackedWeight
from headrace.checkpoints.float4 import float4_form, float4_rows
from headrace.checkpoints.weights import Factor, FactorForm, QuantizedForm, QuantizedRows
from headrace.models.blocks import ClampedGate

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


def tiles_of(chunks, heads, kv_heads, head_bytes, padded_rows=None, **seen):
    sight = Sight(Tiling.of(heads, kv_heads, head_bytes, 128), **seen)
    plan = plan_step(chunks, Layout((sight,)), padded_rows)
    return plan.batch(torch.from_numpy(plan.indices).to(DEVICE)).tiles[sight]


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


STREAMS = [
    chunk(0, 1, [30]),
    chunk(300, 1, [*range(9), 20]),  # these three share a prefix that is long enough to cut
    chunk(288, 1, [*range(9), 21]),
    chunk(330, 1, [*range(9), 22, 23]),
    chunk(31, 1, [24]),
]
MIXED = [chunk(70, 37, [0, 1, 25, 26]), *STREAMS, chunk(0, 5, [27])]
SHORT = [chunk(40, 5, [0, 1]), chunk(70, 1, [0, 2, 3]), Chunk([0] * 3, 66, [0, 2, 4], [], drafted=2)]


@pytest.mark.parametrize("width", [72, 1100])
def test_add_norm_and_normalize(dtype, width):
    rms = Norm(random(width), 0.01)
    layer_norm = Norm(random(width), 0.02, random(width))
    residual = random(3, width)
    delta = random(3, width, dtype=dtype)
    for joint, norm in [(Joint(), rms), (Joint(rms, 0.3, layer_norm, 1.5), None), (Joint(scale=2.0), layer_norm)]:
        expected = residual.clone()
        actual = fused.add_norm(residual, delta, joint, norm, dtype)
        assert_close(actual, plain.add_norm(expected, delta, joint, norm, dtype))
        assert_close(residual, expected)
        assert_close(fused.normalize(delta, norm, torch.float32), plain.normalize(delta, norm, torch.float32))


@pytest.mark.parametrize(
    "activation", ["silu", "gelu", "gelu_tanh", "relu", "sigmoid", "identity", ClampedGate(1, 1.7)]
)
def test_activate(dtype, activation):
    gate, up = (2 * random(2, 2200, dtype=dtype)).chunk(2, dim=1)
    for factor in [up, up.float()] if isinstance(activation, ClampedGate) else [up, None]:
        assert_close(fused.activate(gate, factor, activation), plain.activate(gate, factor, activation))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "turned", "normed", "stores"),
    [
        pytest.param(14, 2, 48, 48, True, True, id="norms"),
        pytest.param(2, 2, 32, 32, False, True, id="plain"),
        pytest.param(2, 1, 48, 12, True, True, id="partly turned"),
        pytest.param(2, 1, 32, 0, False, True, id="not turned"),
        pytest.param(2, 1, 32, 32, True, False, id="only queries"),
    ],
)
def test_rotate_and_store_writes_only_the_rows_own_slots(dtype, heads, kv_heads, size, turned, normed, stores):
    tiles = tiles_of(STREAMS, heads, kv_heads, size * dtype.itemsize, 6)
    widths = [heads * size, kv_heads * size, kv_heads * size]
    projected = random(6, sum(widths), dtype=dtype).split(widths, dim=1)
    norms = HeadNorms(*(Norm(random(size), eps) for eps in (0.01, 0.1, 0.2))) if normed else HeadNorms()
    turns = random(6, turned) if turned else None
    arguments = (Heads(*projected) if stores else Heads(projected[0]), norms, turns, random(6) if normed else None)
    cache = random(2, 32, kv_heads, PAGE_SIZE, size, dtype=dtype)
    expected = cache.clone()
    assert_close(fused.rotate_and_store(*arguments, cache, tiles), plain.rotate_and_store(*arguments, expected, tiles))
    assert_close(cache, expected)


@pytest.mark.parametrize(
    ("chunks", "padded_rows", "heads", "kv_heads", "size", "window", "cap", "has_sinks"),
    [
        pytest.param(MIXED, None, 14, 2, 48, None, None, False, id="mixed"),
        pytest.param(MIXED, None, 4, 1, 32, 20, None, False, id="window"),
        pytest.param(MIXED, None, 1, 1, 8, None, None, False, id="one small head"),
        pytest.param(STREAMS, 8, 8, 1, 128, None, None, False, id="padded streams"),
        pytest.param(SHORT, None, 2, 1, 256, 24, 2.0, False, id="heads of 256 with a cap"),
        pytest.param(SHORT, None, 8, 1, 512, None, None, False, id="heads of 512"),
        pytest.param(SHORT, 10, 6, 2, 16, None, None, True, id="sinks"),
    ],
)
def test_attend_reads_only_what_it_sees(dtype, chunks, padded_rows, heads, kv_heads, size, window, cap, has_sinks):
    tiles = tiles_of(chunks, heads, kv_heads, size * dtype.itemsize, padded_rows, window=window)
    cache = torch.full((2, 32, kv_heads, PAGE_SIZE, size), torch.nan, dtype=dtype, device=DEVICE)
    for each in chunks:
        seen = torch.arange(max(each.start - window + 1, 0) if window else 0, each.start + len(each.tokens))
        pages = torch.tensor(each.pages)[seen // PAGE_SIZE]
        cache[:, pages, :, seen % PAGE_SIZE] = random(len(seen), 2, kv_heads, size, dtype=dtype)
    queries = 2 * random(len(tiles.positions), heads, size, dtype=dtype)
    scoring = Scoring(size**-0.5, window, cap=cap, sinks=2 + random(heads) if has_sinks else None)
    expected = plain.attend(queries, cache, tiles, scoring)
    assert expected.isfinite().all()
    assert_close(fused.attend(queries, cache, tiles, scoring), expected)


def test_attend_keeps_packed_inputs_apart(dtype):
    tiles = tiles_of([chunk(0, count, []) for count in (7, 1, 70, 3)], 2, 2, 16 * dtype.itemsize, causal=False)
    cache = random(2, 3, 2, PAGE_SIZE, 16, dtype=dtype)
    queries = random(81, 2, 16, dtype=dtype)
    scoring = Scoring(0.25, causal=False, distance_bias=random(2, 11))
    assert_close(fused.attend(queries, cache, tiles, scoring), plain.attend(queries, cache, tiles, scoring))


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
    weight = PackedWeight(outputs, [plan_packing(form, groups)], bias, DEVICE)
    weight.write(0, QuantizedRows(numbers.integers(0, 1 << bits, (outputs, inputs), np.uint8), Factor(scales), offsets))

    x = random(rows, inputs, dtype=dtype)
    assert_close(fused.packed_product(x, weight), plain.packed_product(x, weight))


def stacked_weight(kind, groups, outputs, inputs, dtype):
    numbers = np.random.default_rng(0)
    bias = random(groups * outputs, dtype=dtype)
    if kind == "floats":
        weight = DenseWeight((groups * outputs, inputs), bias, dtype, DEVICE)
        weight.randomize()
        return weight
    codes = numbers.integers(0, 16, (groups * outputs, inputs), np.uint8)
    if kind == "scattered":
        form = QuantizedForm(4, 8, 32, FactorForm("float16"))
        packings = [plan_packing(form, numbers.permutation(inputs) // 32) for _ in range(groups)]
        weight = PackedWeight(len(codes), packings, None, DEVICE)
        scales = numbers.uniform(0.01, 0.02, (outputs, inputs // 32)).astype(np.float16)
        for first in range(0, len(codes), outputs):
            weight.write(first, QuantizedRows(codes[first : first + outputs], Factor(scales)))
        return weight
    form = float4_form(kind, inputs)
    weight = PackedWeight(len(codes), [plan_packing(form, np.arange(inputs) // form.group_size)], bias, DEVICE)
    least = 124 if kind == "MXFP4" else 50
    scale_bytes = numbers.integers(least, least + 4, (len(codes), inputs // form.group_size), np.uint8)
    weight.write(0, float4_rows(codes, scale_bytes, gain=0.04))
    return weight


@pytest.mark.parametrize("kind", ["MXFP4", "NVFP4"])
@pytest.mark.parametrize("rows", [3, 200])
def test_a_product_with_codes_that_index_a_table(dtype, kind, rows):
    weight = stacked_weight(kind, 1, 40, 160, dtype)
    x = random(rows, 160, dtype=dtype)
    assert_close(fused.packed_product(x, weight), plain.packed_product(x, weight))


@pytest.mark.parametrize("kind", ["floats", "scattered", "MXFP4"])
@pytest.mark.parametrize("ends", [[0, 1, 1, 19, 19], [70, 70, 81]], ids=["few rows", "many rows"])
def test_grouped_product(dtype, kind, ends):
    weight = stacked_weight(kind, len(ends), 72, 160, dtype)
    arguments = (random(ends[-1], 160, dtype=dtype), weight, integers(ends))
    assert_close(grouped.product_by_tiles(*arguments), plain.grouped_product(*arguments))
    if kind == "floats":
        weight.bias = None
        by_pytorch = grouped.product_by_pytorch if INTERPRETED else fused.grouped_product  # which knows where it serves
        assert_close(by_pytorch(*arguments), plain.grouped_product(*arguments))


def test_mix_rows(dtype):
    arguments = (random(6, 1100, dtype=dtype), torch.randperm(6, device=DEVICE).view(2, 3), random(2, 3))
    assert_close(fused.mix_rows(*arguments), plain.mix_rows(*arguments))


def moves_of(max_draft):
    """A new sequence, a stream that stays in its slot, a fork, and padding. Slot 4 is never written."""
    drafted = min(max_draft, 2)
    return integers(
        [
            Move(first_row=0, rows=18, drafted=0, source=NO_SLOT, target=0),
            Move(first_row=18, rows=1 + drafted, drafted=drafted, source=1, target=1, accepted=max_draft),
            Move(first_row=21, rows=2, drafted=0, source=2, target=3, accepted=drafted),
            Move(),
        ]
    )


@pytest.mark.parametrize(("width", "max_draft", "activation"), [(4, 3, "silu"), (3, 0, "identity")])
def test_convolve(dtype, width, max_draft, activation):
    x = random(24, 200, dtype=dtype)[:, 20:160]
    taps = random(140, width)
    past = random(5, width - 1 + max_draft, 140)
    past[[0, 3, 4]] = torch.nan
    expected = past.clone()
    actual = fused.convolve(x, taps, past, moves_of(max_draft), activation)
    assert actual.isfinite().all()
    assert_close(actual, plain.convolve(x, taps, expected, moves_of(max_draft), activation))
    assert_close(past, expected)


@pytest.mark.parametrize(("key_head_of", "value_size", "max_draft"), [([1, 0, 1], 8, 3), ([0], 40, 0)])
def test_delta_rule(key_head_of, value_size, max_draft):
    torch.manual_seed(0)
    heads = len(key_head_of)
    rule = DeltaRule(random(heads).abs() / 10, integers(key_head_of), max(key_head_of) + 1)
    width = 2 * rule.key_heads * 12 + heads * (value_size + 2)
    inputs = random(24, width)
    states = DeltaStates(random(5, heads, 12, value_size), random(5, max_draft, width))
    states.matrices[[0, 3, 4]] = torch.nan
    expected = DeltaStates(*(tensor.clone() for tensor in states))
    actual = fused.delta_rule(inputs, rule, states, moves_of(max_draft))
    assert actual.isfinite().all()
    assert_close(actual, plain.delta_rule(inputs, rule, expected, moves_of(max_draft)))
    assert_close(states.matrices, expected.matrices)
    assert_close(states.drafts, expected.drafts)


def test_a_whole_gptq_model_matches_transformers(monkeypatch, tmp_path):
    from tests.support.backends.torch_backend import error_in_logits, step_logprobs, torch_backend
    from tests.support.models.quantized_models import write_gptq
    from tests.support.models.tiny_models import VOCAB_SIZE, reference_logits, tiny_model

    monkeypatch.setattr(transformer, "kernels_for", lambda device: fused)
    reference, tokens = tiny_model("qwen2"), list(range(3, 43))
    backend = torch_backend(write_gptq(tmp_path, reference, sym=False, desc_act=True), DEVICE.type)
    logprobs = step_logprobs(backend, tokens, VOCAB_SIZE, streamed=1)
    assert error_in_logits(logprobs, reference_logits(reference, tokens)) < 3e-5


@pytest.mark.full
@pytest.mark.parametrize("name", ["gemma4_e2b", "gemma4_moe", "qwen3_5_moe", "lfm2", "gpt_oss", "ministral3", "gpt2"])
def test_a_whole_model_with_other_bodies_matches_transformers(monkeypatch, tmp_path, name):
    from tests.support.backends.torch_backend import error_in_logits, step_logprobs, torch_backend
    from tests.support.models.families import TOKENS, write_family
    from tests.support.models.tiny_models import VOCAB_SIZE, reference_logits

    monkeypatch.setattr(transformer, "kernels_for", lambda device: fused)
    tokens = TOKENS[:23]
    expected = reference_logits(write_family(tmp_path, name), tokens)
    logprobs = step_logprobs(torch_backend(tmp_path, DEVICE.type), tokens, VOCAB_SIZE, streamed=1)
    assert error_in_logits(logprobs, expected) < 5e-5
