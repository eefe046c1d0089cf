"""Whole models against transformers: within a tolerance, as sums are taken in other orders."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from headrace.backends.torch.device import choose_dtype
from headrace.backends.torch.packing import plan_packing
from headrace.backends.torch.weights import PackedWeight
from headrace.checkpoints.float4 import float4_form
from headrace.checkpoints.locate import locate
from headrace.config import EngineConfig
from headrace.errors import ConfigError
from headrace.models.load import load_model
from tests.models.test_against_transformers import SMOLLM2, TOKENS, VARIANTS
from tests.support.backends.torch_backend import backend_on_ranks, error_in_logits, step_logprobs, torch_backend
from tests.support.models.checkpoint_tools import edit_json, edit_tensors
from tests.support.models.families import write_family
from tests.support.models.gguf_models import write_gguf
from tests.support.models.interpreter import interpreted_logits
from tests.support.models.quantized_models import (
    pack_gptq,
    round_to_groups,
    write_awq,
    write_compressed_tensors,
    write_gptq,
    write_packed,
)
from tests.support.models.tiny_models import reference_logits, tiny_model

TOLERANCE = {"float32": 3e-5, "float16": 5e-3, "bfloat16": 4e-2}  # relative, in the logits


def assert_matches(path, reference, device, dtype="float32", tokens=TOKENS, **settings):
    expected = reference_logits(reference, tokens)
    logprobs = step_logprobs(torch_backend(path, device, dtype=dtype, **settings), tokens, expected.shape[1])
    assert error_in_logits(logprobs, expected) < TOLERANCE[dtype]


def write_mixed(folder, model):
    """Keys stay floats between packed queries and values, so the three cannot be stacked."""

    def pack(name, weight):
        rounded = round_to_groups(weight, 4, 32, symmetric=True)
        return None if name.endswith(("k_proj", "up_proj")) else (rounded, pack_gptq(rounded))

    return write_packed(folder, model, pack, {"quant_method": "gptq", "bits": 4, "group_size": 32})


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_architecture_matches(tmp_path, device, variant):
    architecture, config = VARIANTS[variant]
    reference = tiny_model(architecture, **config)
    reference.save_pretrained(tmp_path)
    assert_matches(tmp_path, reference, device)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("write", [lambda folder, model: model.save_pretrained(folder), write_gptq], ids=["", "gptq"])
def test_16_bit_activations_match(tmp_path, device, dtype, write):
    reference = tiny_model("qwen2").to(getattr(torch, dtype)).float()
    write(tmp_path, reference)
    assert_matches(tmp_path, reference, device, dtype)


@pytest.mark.parametrize(
    "write",
    [
        pytest.param(partial(write_gptq, group_size=128), id="gptq"),
        pytest.param(partial(write_gptq, group_size=64, sym=False, desc_act=True), id="gptq desc_act"),
        pytest.param(partial(write_gptq, group_size=-1, version=2), id="gptq by row"),
        pytest.param(partial(write_gptq, group_size=8, sym=False), id="gptq groups of 8"),
        pytest.param(partial(write_gptq, group_size=48, desc_act=True), id="gptq short last group"),
        pytest.param(partial(write_gptq, bits=8, sym=False), id="gptq 8 bits"),
        pytest.param(write_mixed, id="partly packed"),
        pytest.param(partial(write_awq, group_size=128), id="awq"),
        pytest.param(partial(write_compressed_tensors, preset="W4A16", scale_dtype=torch.bfloat16), id="w4a16"),
        pytest.param(partial(write_compressed_tensors, preset="W8A8"), id="w8a8"),
    ],
)
def test_quantised_safetensors_match(tmp_path, device, write):
    if device == "cuda" and getattr(write, "func", None) is write_compressed_tensors:
        pytest.importorskip("compressed_tensors")  # a GPU machine may have no network
    reference = tiny_model("qwen2")
    assert_matches(write(tmp_path, reference), reference, device)


@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q4_0", "Q5_1", "Q4_K", "Q6_K", "Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS"])
def test_gguf_matches(tmp_path, device, kind):
    reference = tiny_model("llama", hidden_size=256, head_dim=64, tie_word_embeddings=True)
    assert_matches(write_gguf(tmp_path / "model.gguf", reference, kind), reference, device)


@pytest.mark.full
def test_smollm2_matches():
    folder = locate(SMOLLM2)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    assert_matches(folder, reference, "cpu", tokens=TOKENS[:40])


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.full)])
def test_experts_that_each_scatter_their_groups_in_their_own_way(tmp_path, device, ranks):
    write_family(tmp_path, "qwen3_moe")
    random = torch.Generator().manual_seed(0)
    changes = {}
    for name, weight in load_file(tmp_path / "model.safetensors").items():
        if ".experts." in name:
            tensors = pack_gptq(round_to_groups(weight, 4, 32, symmetric=True))
            tensors["g_idx"] = tensors["g_idx"][torch.randperm(weight.shape[1], generator=random)]
            changes |= {name: None} | {name.removesuffix("weight") + key: tensor for key, tensor in tensors.items()}
    edit_tensors(tmp_path, changes)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    edit_json(tmp_path / "config.json", quantization_config=settings)
    model = load_model(tmp_path)
    first, second, *_ = model.bodies[1].experts
    assert (first.down.weight.group_index() != second.down.weight.group_index()).any()
    with backend_on_ranks(tmp_path, device, ranks) as backend:
        logprobs = step_logprobs(backend, TOKENS, model.vocabulary_size)
    assert error_in_logits(logprobs, interpreted_logits(model, TOKENS)) < TOLERANCE["float32"]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("writer", "tolerance", "storage"),
    [
        ("write_mxfp4_gpt_oss", 3e-5, "4-bit as stored"),
        ("write_fp8_mixture", 3e-5, "float32 (widened from float8)"),
        ("write_nvfp4_llama", 0.01, "4-bit as stored"),  # the library unpacks to bfloat16
    ],
)
def test_small_floats_match(tmp_path, writer, tolerance, storage, ranks):
    from tests.checkpoints import test_formats_run  # it needs the C++ kernels, which a GPU machine may lack

    expected = reference_logits(getattr(test_formats_run, writer)(tmp_path), TOKENS)
    with backend_on_ranks(tmp_path, "cpu", ranks) as backend:
        assert storage in backend.info.description
        assert error_in_logits(step_logprobs(backend, TOKENS, expected.shape[1]), expected) < tolerance


def test_mxfp4_takes_4_bits_a_weight_and_a_byte_a_group():
    packing = plan_packing(float4_form("MXFP4", 4096), np.arange(4096) // 32)
    assert PackedWeight(1, [packing], None, torch.device("meta")).bytes == 4096 // 2 + 4096 // 32 + 4


def test_4_bit_weights_stay_packed(tmp_path):
    backend = torch_backend(write_gptq(tmp_path, tiny_model("qwen2"), group_size=128))
    projections, floats = 2 * 128 * (128 + 64 + 64 + 128 + 3 * 256), 2 * 320 * 128
    assert backend.transformer.weights.bytes == projections // 2 + projections // 128 * 2 + floats * 4


@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
def test_no_weight_is_rounded_unasked(tmp_path, stored):
    tiny_model().to(stored).save_pretrained(tmp_path)
    choose = partial(choose_dtype, EngineConfig(model=""), load_model(tmp_path))
    assert (choose(torch.device("cuda")), choose(torch.device("cpu"))) == (stored, torch.float32)


def test_int8_is_refused(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="int8 is only for the cpu back end"):
        torch_backend(tmp_path, quantization="int8")


def test_the_start_up_line_says_that_no_gpu_has_run_it(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    assert "has not yet run on a GPU" in torch_backend(tmp_path).info.description
