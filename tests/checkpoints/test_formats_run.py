"""Whole models in the formats with small floats and tables, from the file to the logits."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from headrace.checkpoints.weights import QuantizedForm
from headrace.models.load import load_model, outline_model
from tests.support.backends.native import backend_logits, cpu_backend
from tests.support.backends.torch_backend import error_in_logits, step_logprobs, torch_backend
from tests.support.models import llama_cpp
from tests.support.models.checkpoint_tools import edit_json, edit_tensors, relative_error
from tests.support.models.families import TOKENS, write_family
from tests.support.models.interpreter import interpreted_logits
from tests.support.models.quantized_models import pack_gptq, round_to_groups, write_compressed_tensors
from tests.support.models.tiny_models import VOCAB_SIZE, reference_logits, tiny_model

EXACT = 2e-5  # the relative error that the order of sums in float32 leaves
ROUNDED = 0.03  # a typical token's, with activations in int8


def write_mxfp4_gpt_oss(folder):
    model = write_family(folder, "gpt_oss")
    random = torch.Generator().manual_seed(0)
    changes = {}
    for name, parameter in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = parameter.shape
            exponent = 127 + int(torch.log2(parameter.std() / 3))
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=random, dtype=torch.uint8)
            scales = torch.randint(exponent - 1, exponent + 1, blocks.shape[:-1], generator=random, dtype=torch.uint8)
            parameter.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            changes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    edit_tensors(folder, changes)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return model


def write_fp8_mixture(folder):
    model = write_family(folder, "qwen3_moe")
    random = torch.Generator().manual_seed(0)
    changes = {}
    unpacked = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            scales = (torch.rand(len(weight) // 32, weight.shape[1] // 32, generator=random) + 1) / 100
            codes = (weight / torch.kron(scales, torch.ones(32, 32))).to(torch.float8_e4m3fn)
            changes |= {name: codes, f"{name}_scale_inv": scales}
            unpacked[name] = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    edit_tensors(folder, unpacked)
    model = type(model).from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    edit_tensors(folder, changes)
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    return model


def write_nvfp4_llama(folder):
    model = tiny_model()
    write_compressed_tensors(folder, model, "NVFP4", scale_dtype=None)
    return model


def typical_error(logits, expected):
    """The median, since rounding changes the choice of experts for a few tokens."""
    return np.median([relative_error(*pair) for pair in zip(logits, expected, strict=True)])


def four_bit_forms(model):
    return [matrix.form for matrix in model.matrices if isinstance(matrix.form, QuantizedForm)]


@pytest.mark.parametrize(
    ("write", "tolerance", "storage"),
    [
        (write_mxfp4_gpt_oss, EXACT, "4-bit as stored"),
        (write_fp8_mixture, EXACT, "float32 (widened from float8)"),
        (write_nvfp4_llama, 0.01, "4-bit as stored"),  # the library unpacks to bfloat16
    ],
)
def test_safetensors_give_the_logits_of_transformers(tmp_path, write, tolerance, storage):
    expected = reference_logits(write(tmp_path), TOKENS)
    model = load_model(tmp_path)
    assert relative_error(interpreted_logits(model, TOKENS), expected) < tolerance

    backend = cpu_backend(tmp_path, quantization="none", threads=1)
    assert storage in backend.info.description
    assert typical_error(backend_logits(backend, TOKENS), expected) < ROUNDED

    backend = torch_backend(tmp_path, dtype="float32")
    assert storage in backend.info.description
    assert error_in_logits(step_logprobs(backend, TOKENS, VOCAB_SIZE), expected) < tolerance

    dummy = load_model(tmp_path, "dummy")
    assert four_bit_forms(outline_model(tmp_path)) == four_bit_forms(dummy) == four_bit_forms(model)
    assert 0.1 < interpreted_logits(dummy, TOKENS[:4]).std() < 10


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_moe"])
def test_each_matrix_of_a_mixture_may_have_its_own_order_and_each_role_its_own_type(tmp_path, name):
    """As GPTQ with `desc_act` and settings by module writes it. The routers and the delta net's gates stay floats."""
    floats = reference_logits(write_family(tmp_path, name), TOKENS)
    error_of_int8 = typical_error(backend_logits(cpu_backend(tmp_path, threads=1), TOKENS), floats)
    tensors = load_file(tmp_path / "model.safetensors")
    for key in [key for key, stack in tensors.items() if ".experts." in key and stack.ndim == 3]:
        module, _, role = key.rpartition(".")
        roles = ("gate_proj", "up_proj") if role == "gate_up_proj" else (role,)
        for index, matrix in enumerate(tensors[key]):
            parts = zip(roles, matrix.chunk(len(roles)), strict=True)
            tensors |= {f"{module}.{index}.{role}.weight": part for role, part in parts}
        tensors[key] = None
    for key in [key for key in tensors if key.endswith(("_proj.weight", "in_proj_qkv.weight"))]:
        bits = 8 if "up_proj" in key else 4
        rounded = round_to_groups(tensors[key], bits, 32, symmetric=False, scattered=True, lowest_zero=0)
        tensors |= {key.removesuffix("weight") + part: tensor for part, tensor in pack_gptq(rounded, 1).items()}
        tensors[key] = None
    edit_tensors(tmp_path, tensors)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": {".*up_proj": {"bits": 8}}}
    edit_json(tmp_path / "config.json", quantization_config=settings)

    expected = interpreted_logits(load_model(tmp_path), TOKENS)
    # The tiny models differ in how much they magnify rounding.
    assert typical_error(backend_logits(cpu_backend(tmp_path, threads=1), TOKENS), expected) < 1.5 * error_of_int8
    assert error_in_logits(step_logprobs(torch_backend(tmp_path, dtype="float32"), TOKENS, VOCAB_SIZE), expected) < 1e-4


def test_fp8_is_rounded_again_as_its_floats_would_be_and_says_so(tmp_path):
    write_fp8_mixture(tmp_path / "fp8").save_pretrained(tmp_path / "floats")
    backend = cpu_backend(tmp_path / "fp8", threads=1)
    assert "int8 (from float8)" in backend.info.description
    expected = backend_logits(cpu_backend(tmp_path / "floats", threads=1), TOKENS)
    np.testing.assert_array_equal(backend_logits(backend, TOKENS), expected)


@pytest.mark.full
@pytest.mark.parametrize("write", [write_mxfp4_gpt_oss, write_nvfp4_llama])
def test_llama_cpps_converter_keeps_small_floats_as_they_are(tmp_path, write):
    write(tmp_path)
    original = load_model(tmp_path)
    converted = load_model(llama_cpp.convert(tmp_path, tmp_path / "model.gguf"))
    assert four_bit_forms(converted) == four_bit_forms(original)
    assert relative_error(interpreted_logits(converted, TOKENS), interpreted_logits(original, TOKENS)) < EXACT


@pytest.mark.full
@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K_S", "IQ4_NL", "IQ4_XS", "MXFP4_MOE"])
def test_a_mixture_from_llama_quantize_gives_the_logits_of_llama_cpp(tmp_path, kind):
    write_family(tmp_path, "qwen3_moe", hidden_size=256, head_dim=64, moe_intermediate_size=256)
    path = llama_cpp.quantize(llama_cpp.convert(tmp_path, tmp_path / "floats.gguf"), tmp_path / "model.gguf", kind)
    assert all(form.bits == 4 for form in four_bit_forms(load_model(path)))
    logits = backend_logits(cpu_backend(path, threads=1), TOKENS)
    assert typical_error(logits, llama_cpp.logits(path, TOKENS)) < 2 * ROUNDED  # both round activations
