"""Granite's multipliers on both back ends, and its real weights."""

import numpy as np
import pytest
import torch
import transformers

from headrace.checkpoints.locate import locate
from headrace.checkpoints.text_assets import load_text_assets
from headrace.models.load import load_model
from tests.backends.cpu.test_accuracy import TEXTS, mean_kl, reference_model, windows
from tests.models.test_against_transformers import FLOAT_TOLERANCE, QUANTIZED_TOLERANCE, TOKENS, error_of
from tests.support.backends.native import model_logits
from tests.support.backends.torch_backend import error_in_logits, step_logprobs, torch_backend
from tests.support.models.checkpoint_tools import relative_error
from tests.support.models.gguf_models import convert_with_llama_cpp, write_gguf
from tests.support.models.interpreter import interpreted_states
from tests.support.models.tiny_models import VOCAB_SIZE, reference_logits, tiny_model

REAL_GRANITE = "ibm-granite/granite-4.0-350m"
MULTIPLIERS = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.3,
    "residual_multiplier": 0.263,
    "logits_scaling": 5.0,
}
GRANITE_3 = MULTIPLIERS | {"rms_norm_eps": 0.1}  # large enough to show in the logits
GRANITE_4 = GRANITE_3 | {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "position_embedding_type": "rope",
    "shared_intermediate_size": 200,
}
TIED = {"tie_word_embeddings": True}
VARIANTS = {
    "3": ("granite", GRANITE_3 | TIED),
    "3 with biases and its own head": ("granite", GRANITE_3 | {"attention_bias": True, "mlp_bias": True}),
    "4": ("granitemoehybrid", GRANITE_4 | TIED),
}


def torch_error_of(path, reference, **settings):
    backend = torch_backend(path, **settings)
    return error_in_logits(step_logprobs(backend, TOKENS, VOCAB_SIZE), reference_logits(reference, TOKENS))


@pytest.mark.parametrize("variant", VARIANTS)
def test_safetensors_match_on_both_back_ends(tmp_path, variant):
    architecture, config = VARIANTS[variant]
    reference = tiny_model(architecture, **config)
    reference.to(torch.bfloat16).save_pretrained(tmp_path)
    reference = reference_model(tmp_path)
    assert error_of(tmp_path, reference, quantization="none") < FLOAT_TOLERANCE
    assert error_of(tmp_path, reference) < QUANTIZED_TOLERANCE
    assert torch_error_of(tmp_path, reference, dtype="float32") < FLOAT_TOLERANCE


@pytest.mark.parametrize("setting", GRANITE_3)
def test_each_multiplier_shows_far_outside_the_tolerance(setting):
    right = reference_logits(tiny_model("granite", **GRANITE_3), TOKENS)
    wrong = reference_logits(tiny_model("granite", **GRANITE_3 | {setting: 2 * GRANITE_3[setting]}), TOKENS)
    assert relative_error(wrong, right) > 5 * FLOAT_TOLERANCE


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_1", "Q4_K", "Q6_K"])
def test_gguf_matches_on_both_back_ends(tmp_path, kind):
    reference = tiny_model("granite", **GRANITE_3, **TIED, hidden_size=256, head_dim=64)
    by_layer = {"granite.attention.head_count_kv": [2, 2]}  # as in Granite 4's files
    path = write_gguf(tmp_path / "model.gguf", reference, kind, metadata=by_layer)
    if kind.startswith("Q"):
        assert error_of(path, reference) < QUANTIZED_TOLERANCE
    else:
        assert error_of(path, reference, quantization="none") < FLOAT_TOLERANCE
    assert torch_error_of(path, reference, dtype="float32") < FLOAT_TOLERANCE


def test_a_tied_embedding_is_held_once(tmp_path):
    tiny_model("granite", **GRANITE_3, **TIED).save_pretrained(tmp_path)
    model = load_model(tmp_path)
    assert model.head.weight is model.embedding.tokens


@pytest.mark.full
def test_real_weights_match_from_safetensors_and_from_llama_cpp_s_converter(tmp_path):
    folder = locate(REAL_GRANITE)
    converted = tmp_path / "model.gguf"
    convert_with_llama_cpp(folder, converted, "--outtype=bf16")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS.values():
        assert load_text_assets(converted).tokenizer.encode(text).ids == tokenizer(text).input_ids

    ids = windows(folder, TEXTS["prose"], 1)[0, :200]
    expected = reference_model(folder)(ids[None]).logits[0]
    for path in (folder, converted):
        logits = model_logits(path, ids.tolist(), quantization="none")
        assert np.abs(logits - expected.numpy()).max() < 0.05
        assert mean_kl(expected, logits) < 2e-6


def test_hidden_states_are_not_divided_as_the_logits_are(tmp_path):
    reference = tiny_model("granite", **GRANITE_3, **TIED).model
    reference.save_pretrained(tmp_path)
    expected = reference(torch.tensor([TOKENS])).last_hidden_state[0].numpy()
    assert relative_error(interpreted_states(load_model(tmp_path), TOKENS), expected) < 2e-5
