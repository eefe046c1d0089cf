"""Whole models, from their files to their logits, against transformers."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers

from headrace.checkpoints.locate import locate
from tests.support.backends.native import model_logits
from tests.support.models.checkpoint_tools import relative_error
from tests.support.models.gguf_models import convert_with_llama_cpp, write_gguf
from tests.support.models.quantized_models import write_awq, write_compressed_tensors, write_gptq
from tests.support.models.tiny_models import VOCAB_SIZE, reference_logits, tiny_model

TOKENS = np.random.default_rng(0).integers(0, VOCAB_SIZE, 150).tolist()
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Relative errors in the logits. Keys and values are rounded to 16 bits, and activations to 8 before quantised weights.
FLOAT_TOLERANCE = 2e-3
QUANTIZED_TOLERANCE = 4e-2


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0} | settings}


LINEAR = rope("linear", factor=4.0)
LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
YARN = rope("yarn", factor=8.0, original_max_position_embeddings=256)
UPPER_WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
VARIANTS = {
    "llama": ("llama", {}),
    "llama-2": ("llama", {"num_key_value_heads": 4}),
    "one key head": ("llama", {"num_key_value_heads": 1}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "large eps": ("llama", {"rms_norm_eps": 0.01}),
    "odd sizes": ("llama", {"hidden_size": 72, "intermediate_size": 100, "head_dim": 48, "vocab_size": 333}),
    "theta": ("llama", rope("default", rope_theta=1e6)),
    "linear": ("llama", LINEAR),
    "llama3": ("llama", LLAMA3),
    "yarn": ("llama", YARN),
    "qwen2 yarn": ("qwen2", YARN),
    "mistral": ("mistral", {"sliding_window": 37}),
    "qwen2": ("qwen2", {"hidden_size": 224, "num_attention_heads": 7, "num_key_value_heads": 1}),
    "qwen2 window": ("qwen2", UPPER_WINDOW),
    "qwen3": ("qwen3", {"head_dim": 128}),
}


def error_of(path, reference, **engine_config):
    return relative_error(model_logits(path, TOKENS, **engine_config), reference_logits(reference, TOKENS))


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_architecture_matches(tmp_path, variant):
    architecture, config = VARIANTS[variant]
    reference = tiny_model(architecture, **config)
    reference.save_pretrained(tmp_path)
    assert error_of(tmp_path, reference, quantization="none") < FLOAT_TOLERANCE


@pytest.mark.parametrize(
    ("architecture", "right", "wrong"),
    [
        ("llama", LINEAR, {}),
        ("llama", LLAMA3, {}),
        ("qwen2", YARN, {"rope_parameters": YARN["rope_parameters"] | {"attention_factor": 1.0}}),
        ("mistral", {"sliding_window": 37}, {"sliding_window": 38}),
        ("qwen2", UPPER_WINDOW, UPPER_WINDOW | {"sliding_window": 21}),
    ],
)
def test_a_slightly_wrong_model_would_be_far_outside_the_tolerance(architecture, right, wrong):
    right, wrong = (reference_logits(tiny_model(architecture, **config), TOKENS) for config in (right, wrong))
    assert relative_error(wrong, right) > 10 * FLOAT_TOLERANCE


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_shards_match(tmp_path, dtype):
    tiny_model("qwen2").to(dtype).save_pretrained(tmp_path, max_shard_size="200KB")
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).requires_grad_(False)
    assert error_of(tmp_path, reference, quantization="none") < FLOAT_TOLERANCE


def test_qwen2_matches_with_key_biases_in_the_hundreds(tmp_path):
    reference = tiny_model("qwen2", **rope("default", rope_theta=1e6))
    for layer in reference.model.layers:  # as in the real models, on the channels that RoPE turns slowest
        layer.self_attn.k_proj.bias.view(2, 32)[:, [15, 31]] = torch.tensor([[300.0, -170.0], [-420.0, 250.0]])
    reference.save_pretrained(tmp_path)
    assert error_of(tmp_path, reference, quantization="none") < 5e-3  # float16 holds such keys in steps of 0.25


@pytest.mark.parametrize(
    "write",
    [
        pytest.param(partial(write_gptq, group_size=128), id="gptq"),
        pytest.param(partial(write_gptq, group_size=64, sym=False, desc_act=True), id="gptq desc_act"),
        pytest.param(partial(write_gptq, group_size=-1, version=2), id="gptq by row"),
        pytest.param(partial(write_gptq, group_size=16, sym=False), id="gptq groups of 16"),
        pytest.param(partial(write_gptq, group_size=48, desc_act=True), id="gptq short last group"),
        pytest.param(partial(write_gptq, bits=8), id="gptq 8 bits"),
        pytest.param(partial(write_gptq, bits=8, sym=False), id="gptq 8 bits asymmetric"),
        pytest.param(partial(write_awq, group_size=128), id="awq"),
        pytest.param(partial(write_compressed_tensors, preset="W4A16", scale_dtype=torch.bfloat16), id="w4a16"),
        pytest.param(partial(write_compressed_tensors, preset="W4A16_ASYM"), id="w4a16 asymmetric"),
        pytest.param(partial(write_compressed_tensors, preset="W8A8"), id="w8a8"),
    ],
)
def test_quantised_safetensors_match(tmp_path, write):
    reference = tiny_model("qwen2")
    assert error_of(write(tmp_path, reference), reference) < QUANTIZED_TOLERANCE


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"])
@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_gguf_matches(tmp_path, architecture, kind):
    reference = tiny_model(architecture, hidden_size=256, head_dim=64, tie_word_embeddings=architecture == "qwen3")
    path = write_gguf(tmp_path / "model.gguf", reference, kind)
    if kind.startswith("Q"):
        assert error_of(path, reference) < QUANTIZED_TOLERANCE
    else:
        assert error_of(path, reference, quantization="none") < FLOAT_TOLERANCE


def test_a_gguf_file_s_sliding_window_matches(tmp_path):
    reference = tiny_model("mistral", sliding_window=37)
    path = write_gguf(tmp_path / "model.gguf", reference, metadata={"llama.attention.sliding_window": 37})
    assert error_of(path, reference, quantization="none") < FLOAT_TOLERANCE


@pytest.mark.full
@pytest.mark.parametrize("variant", ["biases", "linear", "llama3", "yarn", "qwen3"])
def test_files_from_llama_cpp_s_converter_match(tmp_path, variant):
    architecture, config = VARIANTS[variant]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(locate(SMOLLM2))  # one that the converter knows
    reference = tiny_model(architecture, **config, vocab_size=len(tokenizer))
    reference.save_pretrained(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(locate(SMOLLM2) / name)
    convert_with_llama_cpp(tmp_path, tmp_path / "model.gguf", "--outtype=f32", "--split-max-tensors=16")
    assert error_of(min(tmp_path.glob("*.gguf")), reference, quantization="none") < FLOAT_TOLERANCE


@pytest.mark.full
def test_smollm2_matches():
    folder = locate(SMOLLM2)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    assert error_of(folder, reference, quantization="none") < FLOAT_TOLERANCE
