import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from headrace.errors import CheckpointError
from headrace.models.load import load_model
from tests.support.models.checkpoint_tools import assert_holds_weights_of, edit_json, edit_tensors
from tests.support.models.tiny_models import tiny_model, write_tiny_model


@pytest.fixture
def folder(tmp_path):
    return write_tiny_model(tmp_path, "qwen2")


def assert_refused(folder, message):
    with pytest.raises(CheckpointError, match=message) as caught:
        load_model(folder)
    assert str(folder) in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_sharded_weights_come_as_they_are_stored(tmp_path, dtype):
    reference = tiny_model("qwen2").to(getattr(torch, dtype))
    reference.save_pretrained(tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    model = load_model(tmp_path)
    assert_holds_weights_of(model, reference)
    assert model.embedding.tokens.form == dtype
    assert model.bodies[0].rope is model.bodies[2].rope


def test_tied_embeddings_are_one_matrix_even_if_stored_twice(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, {"lm_head.weight": load_file(folder / "model.safetensors")["model.embed_tokens.weight"]})
    model = load_model(folder)
    assert model.head.weight is model.embedding.tokens


YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    ("settings", "context_length"),
    [
        ({}, 2048),
        ({"rope_theta": 1000000, "rope_scaling": None}, 2048),
        ({"rope_theta": 5e5, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}, 2048),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, 4096),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 2048),
        ({"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"factor": 32.0}}, 2048),
        ({"rope_theta": 1e6, "rope_scaling": YARN}, 8192),
        ({"rope_scaling": YARN | {"truncate": False, "beta_fast": 16, "beta_slow": 2, "attention_factor": 1.5}}, 8192),
        ({"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}}, 8192),
        ({"rope_scaling": YARN | {"factor": None, "original_max_position_embeddings": 256}}, 2048),
    ],
)
def test_rope_settings_in_any_spelling_mean_what_they_do_in_transformers(folder, settings, context_length):
    edit_json(folder / "config.json", remove=["rope_parameters"], **settings)
    expected = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(folder)).rotary_emb
    model = load_model(folder)
    np.testing.assert_allclose(model.bodies[0].rope.frequencies, expected.inv_freq, rtol=2e-6)
    assert model.bodies[0].rope.gain == pytest.approx(expected.attention_scaling)
    assert model.context_length == context_length


@pytest.mark.parametrize(
    ("architecture", "settings", "windows"),
    [
        ("llama", {"sliding_window": 8}, [None, None]),
        ("mistral", {}, [4096, 4096]),
        ("mistral", {"sliding_window": None}, [None, None]),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": False, "max_window_layers": 0}, [None, None]),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1}, [None, 8]),
    ],
)
def test_windows_follow_each_family_s_rules(tmp_path, architecture, settings, windows):
    write_tiny_model(tmp_path, architecture)
    edit_json(tmp_path / "config.json", remove=["sliding_window", "layer_types"], **settings)
    assert [block.key_values.window for block in load_model(tmp_path).bodies[::2]] == windows


def test_null_head_settings_take_their_usual_values(tmp_path):
    write_tiny_model(tmp_path, num_key_value_heads=4)
    edit_json(tmp_path / "config.json", num_key_value_heads=None, head_dim=None)
    attention = load_model(tmp_path).bodies[0]
    assert (attention.key_values.heads, attention.head_size) == (4, 32)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "jamba"}, "architecture 'jamba' is not supported"),
        ({"hidden_act": "mish"}, "'mish'"),
        ({"hidden_size": "128"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "4 heads of size 32 with 3 key heads"),
        ({"head_dim": 2**40}, "head"),
        ({"layer_types": ["full_attention"]}, "one entry for each layer"),
        ({"use_sliding_window": True, "sliding_window": 0, "layer_types": ["sliding_attention"] * 2}, "sliding_window"),
        ({"rope_scaling": {"type": "spiral"}}, "'spiral' is not supported"),
        ({"rope_scaling": {"type": "longrope"}}, "`short_factor` needs 16 numbers"),
        ({"rope_scaling": {"type": "yarn", "factor": float("inf")}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "`partial_rotary_factor` is 0.5"),
        ({"vocab_size": 300}, r"embed_tokens\.weight has shape \[320, 128\], but .* \[300, 128\]"),
    ],
)
def test_a_wrong_setting_is_named(folder, settings, message):
    edit_json(folder / "config.json", **settings)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.layers.1.self_attn.k_proj.bias", None, "is missing"),
        ("lm_head.weight", None, "is missing"),
        ("lm_head.weight", torch.zeros(320, 128, dtype=torch.float8_e4m3fn), "is of type float8"),
    ],
)
def test_a_wrong_tensor_is_named(folder, name, tensor, message):
    edit_tensors(folder, {name: tensor})
    assert_refused(folder, f"tensor {name} {message}")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "is cut off"),
        ("model.safetensors", lambda data: data[:100], "is cut off"),
        ("model.safetensors", lambda data: b"", "is cut off"),
        ("model.safetensors", lambda data: data.replace(b'"shape"', b'"shope"'), "has a damaged header"),
        ("model.safetensors", lambda data: data.replace(b'"F32"', b'"F16"'), "does not fit its shape"),
        ("model.safetensors", lambda data: b"<!DOCTYPE html>", "is not a safetensors file"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ("config.json", lambda data: data[:50], "is not valid JSON"),
        ("config.json", lambda data: b"[]", "does not hold a JSON object"),
    ],
)
def test_a_damaged_file_is_named(folder, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    assert_refused(folder, f"{name}.* {message}")


def test_a_missing_shard_or_index_is_named(tmp_path):
    tiny_model().save_pretrained(tmp_path, max_shard_size="500KB")
    shard, index = sorted(tmp_path.glob("*.safetensors"))[1], tmp_path / "model.safetensors.index.json"
    shard.unlink()
    assert_refused(tmp_path, f"{shard.name} is missing")
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": "../model.safetensors"}}))
    assert_refused(tmp_path, "names a file outside its folder")
    index.unlink()
    assert_refused(tmp_path, f"{index.name} is missing")


def test_pickled_weights_are_refused(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert_refused(folder, "only pickled weights")
