"""A family that cannot compute what a checkpoint asks for says so in one line."""

import json
import shutil

import pytest
import torch

from headrace.errors import CheckpointError
from headrace.models.load import load_model, outline_model
from tests.support.models.checkpoint_tools import edit_json, edit_tensors
from tests.support.models.families import FAMILIES, family_model
from tests.support.models.gguf_models import write_gguf

WRONG_VALUES = [None, -1, 0, 3, 2**40, 0.5, "wrong", [], [0], {"wrong": 1}, True]


@pytest.fixture
def copy_of(written, tmp_path):
    return lambda name: shutil.copytree(written(name).folder, tmp_path / name)


def assert_refused(load, path, message):
    with pytest.raises(CheckpointError, match=message) as caught:
        load(path)
    assert str(path) in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("granite4", {"layer_types": ["mamba", "attention"]}, "Granite with Mamba layers"),
        ("granite4", {"layer_types": ["linear_attention", "full_attention"]}, "Granite with Mamba layers"),
        ("granite4", {"layer_types": None}, "Granite with Mamba layers"),
        ("granite4", {"residual_multiplier": 0}, "residual_multiplier"),
        ("gemma3", {"use_bidirectional_attention": True}, "`use_bidirectional_attention`"),
        ("gemma3", {"hidden_activation": "mish"}, "'mish'"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "`use_bidirectional_attention`"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 4}}}, "`sliding_window`"),
        ("gemma4", {"num_kv_shared_layers": 2}, "leaves layer 0 no keys"),
        ("gemma4_e2b", {"vocab_size_per_layer_input": 100}, "must cover the vocabulary"),
        ("glm4_moe", {"n_group": 2}, "`n_group` is 2"),
        ("gpt2", {"add_cross_attention": True}, "`add_cross_attention`"),
        ("lfm2", {"conv_bias": True}, "`conv_bias`"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "'sliding_attention'"),
        ("mixtral", {"num_experts_per_tok": 5}, "cannot choose 5 of 4 experts"),
        ("mistral", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "`llama_4_scaling_beta`"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "`output_gate_type`"),
        ("qwen3_5", {"linear_num_value_heads": 3}, "must be a multiple"),
        ("llama", {"model_type": "llava", "text_config": {"model_type": "llama"}}, "'llava' is not supported"),
        ("llama", {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "'mistral4' is not supported"),
    ],
)
def test_a_setting_is_refused_before_any_weight_is_fetched(written, tmp_path, name, changes, message):
    shutil.copy(written(name).folder / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    assert_refused(outline_model, tmp_path, message)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "jamba"}, "architecture 'jamba' is not supported"),
        (
            {
                "general.architecture": "granitehybrid",
                "granitehybrid.block_count": 2,
                "granitehybrid.embedding_length": 128,
                "granitehybrid.feed_forward_length": 256,
                "granitehybrid.attention.head_count": 4,
                "granitehybrid.attention.head_count_kv": [0, 2],
            },
            "Granite with Mamba layers",
        ),
        ({"granite.rope.scaling.finetuned": False}, "rope.scaling.finetuned"),
        ({"granite.attention.head_count_kv": [0, 2]}, "num_key_value_heads"),
        ({"granite.attention.sliding_window": 8}, "attention.sliding_window"),
        ({"granite.expert_gating_func": 2}, "expert_gating_func"),
    ],
)
def test_a_gguf_key_is_refused_from_the_header(tmp_path, metadata, message):
    path = write_gguf(tmp_path / "model.gguf", family_model("granite"), metadata=metadata)
    assert_refused(outline_model, path, message)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("llama", "model.layers.0.self_attn.q_norm.weight"),
        ("llama", "model.layers.2.input_layernorm.weight"),
        ("llama", "lm_head.bias"),
        ("llama", "score.weight"),
        ("gemma4", "model.layers.1.self_attn.v_proj.weight"),
        ("gpt2", "transformer.h.0.crossattention.c_attn.weight"),
        ("qwen3_moe", "model.layers.0.mlp.experts.6.up_proj.weight"),
        ("qwen3_moe", "model.layers.0.mlp.shared_expert.up_proj.weight"),
    ],
)
def test_a_weight_that_nothing_reads_is_refused(copy_of, name, tensor):
    folder = copy_of(name)
    edit_tensors(folder, {tensor: torch.ones(4)})
    assert_refused(load_model, folder, f"tensor {tensor} is not supported")


@pytest.mark.parametrize(
    ("name", "tensor", "changes"),
    [
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq", {}),
        ("llama", "model.layers.0.self_attn.rotary_emb.cos_cached", {}),
        ("llama", "model.layers.0.self_attn.k_scale", {}),
        ("llama", "v_head.summary.weight", {}),
        ("gpt2", "transformer.h.0.attn.bias", {}),
        ("gemma4_e2b", "model.layers.4.self_attn.k_proj.weight", {}),
        ("glm4_moe", "model.layers.2.eh_proj.weight", {"num_nextn_predict_layers": 1}),
        ("qwen3_5", "mtp.fc.weight", {}),
    ],
)
def test_buffers_and_draft_layers_are_passed_over(written, copy_of, name, tensor, changes):
    folder = copy_of(name)
    edit_tensors(folder, {tensor: torch.ones(4)})
    edit_json(folder / "config.json", **changes)
    assert len(load_model(folder).matrices) == len(load_model(written(name).folder).matrices)


def test_experts_of_different_types_are_refused(copy_of):
    folder = copy_of("qwen3_moe")
    edit_tensors(folder, {"model.layers.1.mlp.experts.3.up_proj.weight": torch.ones(64, 128, dtype=torch.float16)})
    assert_refused(load_model, folder, "experts of layer 1 are stored in different ways")


@pytest.mark.full
@pytest.mark.parametrize("name", FAMILIES)
def test_any_wrong_value_of_any_setting_opens_or_is_refused_in_a_line(copy_of, name):
    folder = copy_of(name)
    path = folder / "config.json"
    valid = json.loads(path.read_text())
    refusals = []
    for key in valid:
        for value in WRONG_VALUES:
            path.write_text(json.dumps(valid | {key: value}))
            for load in (outline_model, load_model):
                try:
                    load(folder)
                except CheckpointError as error:
                    refusals.append(str(error))
    assert refusals and not any("\n" in refusal for refusal in refusals)
