"""What each family makes of a checkpoint, computed by the plain interpreter, against transformers."""

import copy
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from headrace.models.load import load_model, outline_model
from tests.support.models.checkpoint_tools import edit_json, edit_tensors, relative_error
from tests.support.models.families import FAMILIES, TOKENS, family_model, layers, rope, tempered
from tests.support.models.interpreter import interpreted_logits
from tests.support.models.tiny_models import DEFAULTS, randomized, reference_logits

EXACT = 2e-5  # the relative error that the order of sums in float32 leaves

each_family = pytest.mark.parametrize("name", FAMILIES)


def error_of(path, expected, **options):
    return relative_error(interpreted_logits(load_model(path, **options), TOKENS), expected)


@each_family
def test_each_family_computes_what_transformers_does(written, name):
    assert error_of(*written(name)) < EXACT


@each_family
def test_the_settings_alone_give_the_shapes_and_finite_dummy_weights(written, name):
    folder = written(name).folder
    shapes = [matrix.shape for matrix in load_model(folder).matrices]
    dummy = load_model(folder, "dummy")
    assert [matrix.shape for matrix in outline_model(folder).matrices] == shapes
    assert [matrix.shape for matrix in dummy.matrices] == shapes
    assert np.isfinite(interpreted_logits(dummy, TOKENS[:4])).all()


FULL = "full_attention"
SLIDING = "sliding_attention"
GEMMA_3_SCALING = {"rope_type": "linear", "factor": 8.0}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"hidden_act": "relu"}),
        ("gemma2", {"query_pre_attn_scalar": 12, "attn_logit_softcapping": None}),
        ("gemma3", layers(FULL, SLIDING) | {"query_pre_attn_scalar": 12, "final_logit_softcapping": 2.0}),
        ("gemma4", {"rms_norm_eps": 0.05, "attention_bias": True, "attention_k_eq_v": False}),
        ("gemma4_e2b", {"rms_norm_eps": 0.05}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 96, "activation_function": "gelu"}),
        ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}),
        ("gpt_oss", {"swiglu_limit": 3.0, "swiglu_alpha": 1.0, "intermediate_size": 128}),  # its stacks are square
        ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
        ("granite4", {"position_embedding_type": "nope"}),
        ("glm4_moe", {"norm_topk_prob": False, "n_shared_experts": 2, "use_qk_norm": False}),
        ("lfm2", {"conv_L_cache": 5, "block_ffn_dim_multiplier": 1.5}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 2.0}),
        ("phi3", {"sliding_window": 20, **rope()}),
        (
            "qwen3_moe",
            {"norm_topk_prob": False, "mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 9},
        ),
        ("qwen3_5", {"linear_value_head_dim": 48, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 2}),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 0], "use_sliding_window": True, "sliding_window": 20}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_other_settings_are_honoured(tmp_path, name, settings):
    reference = family_model(name, **settings)
    reference.save_pretrained(tmp_path)
    assert error_of(tmp_path, reference_logits(reference, TOKENS)) < EXACT


@pytest.mark.parametrize(
    ("name", "removed", "added"),
    [
        ("gemma2", ["layer_types", "tie_word_embeddings", "hidden_activation"], {"hidden_act": "gelu"}),
        (
            "gemma3",
            ["layer_types", "rope_parameters", "tie_word_embeddings"],
            {"rope_theta": 1e4, "rope_local_base_freq": 100, "rope_scaling": GEMMA_3_SCALING},
        ),
        ("gemma4", ["per_layer_config", "rope_parameters"], {"global_head_dim": 64, "num_global_key_value_heads": 1}),
        ("gpt_oss", ["layer_types", "rope_parameters"], {}),
        ("lfm2", ["layer_types", "intermediate_size"], {"full_attn_idxs": [1], "block_ff_dim": 256}),
        ("qwen3_5", ["layer_types"], {"full_attention_interval": 2}),
        ("glm4", ["rope_parameters", "partial_rotary_factor"], {}),
        ("smollm3", ["layer_types", "no_rope_layers", "rope_parameters"], {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_older_and_sparser_settings_mean_the_same(written, tmp_path, name, removed, added):
    shutil.copytree(written(name).folder, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", remove=removed, **added)
    assert error_of(tmp_path, written(name).logits) < EXACT


@pytest.mark.parametrize(
    "name", ["mixtral", "qwen3_moe", "qwen3_5_moe", "granitemoe", "granite4_moe", "lfm2_moe", "glm4_moe"]
)
def test_experts_open_in_the_layout_that_transformers_holds_them_in(written, tmp_path, name):
    family_model(name).save_pretrained(tmp_path, save_original_format=False)
    names = load_file(tmp_path / "model.safetensors").keys()
    assert any(key.endswith("experts.gate_up_proj") for key in names)
    assert names != load_file(written(name).folder / "model.safetensors").keys()
    assert error_of(tmp_path, written(name).logits) < EXACT


@pytest.mark.parametrize(("name", "root"), [("gpt2", "transformer."), ("gemma2", "model.")])
def test_tensors_may_lack_their_root(written, tmp_path, name, root):
    tensors = load_file(written(name).folder / "model.safetensors")
    save_file({key.removeprefix(root): tensor for key, tensor in tensors.items()}, tmp_path / "model.safetensors")
    shutil.copy(written(name).folder / "config.json", tmp_path)
    assert error_of(tmp_path, written(name).logits) < EXACT


def test_longrope_ends_the_context_where_its_factors_change_unless_a_longer_one_is_wanted(tmp_path):
    reference = family_model("phi3", original_max_position_embeddings=64)
    reference.save_pretrained(tmp_path)
    for wanted in (None, 64):
        short = load_model(tmp_path, wanted_context=wanted)
        assert short.context_length == 64
        assert relative_error(interpreted_logits(short, TOKENS[:64]), reference_logits(reference, TOKENS[:64])) < EXACT
    assert load_model(tmp_path, wanted_context=65).context_length == 2048
    assert error_of(tmp_path, reference_logits(reference, TOKENS), wanted_context=65) < EXACT


_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 128}
_QWEN_VL = rope(mrope_section=[6, 5, 5], mrope_interleaved=True)
WRAPPERS = {  # the family, settings of the text model, and those of the tower
    "gemma3": ("gemma3", {}, _VISION),
    "gemma4": ("gemma4_e2b", {}, _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}),
    "gemma4_unified": (
        "gemma4",
        {},
        {"mm_embed_dim": 16, "mm_posemb_size": 8, "output_proj_dims": 16, "patch_size": 2},
    ),
    "lfm2_vl": ("lfm2", {"model_type": "lfm2"}, _VISION),
    "mistral3": ("ministral3", {"model_type": "ministral3"}, _VISION | {"head_dim": 8}),
    "qwen2_vl": ("qwen2", _QWEN_VL, {"depth": 1, "embed_dim": 16, "hidden_size": 128, "num_heads": 2}),
    "qwen2_5_vl": ("qwen2", _QWEN_VL, _QWEN_VISION | {"fullatt_block_indexes": [0]}),
    "qwen3_5": ("qwen3_5", {}, _QWEN_VISION),
    "qwen3_5_moe": ("qwen3_5_moe", {}, _QWEN_VISION),
    "qwen3_vl": ("qwen3", _QWEN_VL, _QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": (
        "qwen3_moe",
        _QWEN_VL | {"moe_intermediate_size": 48},
        _QWEN_VISION | {"deepstack_visual_indexes": [0]},
    ),
}


def write_wrapper(folder, wrapper):
    name, text, vision = WRAPPERS[wrapper]
    text = copy.deepcopy(DEFAULTS | FAMILIES[name][1] | text)
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=dict(vision))
    reference = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    tempered(randomized(reference), name).save_pretrained(folder)
    if wrapper == "qwen3_vl_moe":  # its published experts are transposed
        tensors = load_file(folder / "model.safetensors")
        edit_tensors(folder, {key: tensor.mT for key, tensor in tensors.items() if ".experts." in key})
    return reference


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_multimodal_checkpoint_opens_without_its_towers(tmp_path, wrapper):
    reference = write_wrapper(tmp_path, wrapper)
    assert any("vis" in key for key in load_file(tmp_path / "model.safetensors"))
    assert error_of(tmp_path, reference_logits(reference, TOKENS)) < EXACT
    for stand_in in (outline_model(tmp_path), load_model(tmp_path, "dummy")):
        assert len(stand_in.matrices) == len(load_model(tmp_path).matrices)


def test_a_text_model_may_be_nested_thrice(written, tmp_path):
    """As some versions of transformers saved Qwen3.5, with its tower inside the text model."""
    folder = shutil.copytree(written("qwen3_5").folder, tmp_path / "model")
    changes = {"model.language_model.visual.pos_embed.weight": torch.ones(4)}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.startswith("model."):
            rest = name.removeprefix("model.").removeprefix("language_model.")
            changes |= {name: None, f"model.{'language_model.' * 3}{rest}": tensor}
    edit_tensors(folder, changes)
    assert error_of(folder, written("qwen3_5").logits) < EXACT
