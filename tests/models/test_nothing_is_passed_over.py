"""Whatever in a checkpoint changes the answer is honoured, or refused by name."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file, save_model

from headrace.checkpoints.locate import locate
from headrace.checkpoints.text_assets import load_text_assets
from headrace.config import EngineConfig
from headrace.errors import CheckpointError
from headrace.models.load import load_model
from headrace.settings.model_text import load_model_text
from tests.support.models.checkpoint_tools import dequantize, edit_json, edit_tensors
from tests.support.models.gguf_models import write_gguf
from tests.support.models.tiny_models import CHAT_TEMPLATE, tiny_model, write_tiny_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
ADAPTER = {"base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight": torch.ones(8, 128)}


@pytest.fixture
def folder(tmp_path):
    return write_tiny_model(tmp_path / "model", tie_word_embeddings=True)


def assert_refused(path, message):
    with pytest.raises(CheckpointError, match=message) as caught:
        load_model(locate(str(path)))
    assert "\n" not in str(caught.value)


def assert_ends_are_those_of_transformers(folder):
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    model = load_model(folder)
    np.testing.assert_array_equal(dequantize(model.embedding.tokens), reference.model.embed_tokens.weight)
    np.testing.assert_array_equal(dequantize(model.head.weight), reference.lm_head.weight)
    return model


def test_a_single_file_beside_shards_is_refused_naming_both(folder):
    tiny_model(seed=1, tie_word_embeddings=True).save_pretrained(folder, max_shard_size="500KB")
    assert_refused(folder, r"both model\.safetensors and model\.safetensors\.index\.json")
    (folder / "model.safetensors.index.json").unlink()
    assert_refused(folder, r"both model\.safetensors and shards, such as model-00001-of")


@pytest.mark.parametrize("indexed", ["model.safetensors", "model-00001-of-00002.safetensors"])
def test_an_index_with_no_shards_leaves_no_doubt(folder, indexed):
    edit_json(folder / "model.safetensors.index.json", weight_map={"model.norm.weight": indexed})
    assert_ends_are_those_of_transformers(folder)


def test_tied_weights_open_under_the_head_s_name(folder):
    save_model(tiny_model(tie_word_embeddings=True), folder / "model.safetensors", metadata={"format": "pt"})
    assert "model.embed_tokens.weight" not in load_file(folder / "model.safetensors")
    model = assert_ends_are_those_of_transformers(folder)
    assert model.head.weight is model.embedding.tokens


def test_a_stored_head_that_differs_is_used_though_the_settings_tie_it(folder):
    head = load_file(folder / "model.safetensors")["model.embed_tokens.weight"].clone()
    head[[318, 319]] = head[[319, 318]]
    edit_tensors(folder, {"lm_head.weight": head})
    model = assert_ends_are_those_of_transformers(folder)
    np.testing.assert_array_equal(dequantize(model.head.weight), head)


@pytest.mark.parametrize("with_base", [True, False])
@pytest.mark.parametrize("names", [["config.json", "model.safetensors"], ["model.safetensors"], ["model.bin"]])
def test_a_lora_adapter_is_refused_by_name(folder, names, with_base):
    if not with_base:
        shutil.rmtree(folder)
        folder.mkdir()
    for name in names:
        save_file(ADAPTER, folder / f"adapter_{name}")
    assert_refused(folder, f"adapter_{names[0]} belongs to a LoRA adapter")


def test_an_adapter_inside_the_weights_or_as_gguf_is_refused(folder, tmp_path):
    edit_tensors(folder, ADAPTER)
    assert_refused(folder, r"lora_A\.weight belongs to a LoRA adapter")
    path = write_gguf(tmp_path / "lora.gguf", tiny_model(), metadata={"general.type": "adapter"})
    assert_refused(path, r"lora\.gguf belongs to a LoRA adapter")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architectures": ["LlamaForSequenceClassification"]}, r"score\.weight is missing"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "'LlamaForQuestionAnswering' is not supported"),
        ({"architectures": ["BitnetForCausalLM"]}, "'BitnetForCausalLM' is not supported"),
        ({"is_causal": False}, "`is_causal` is False"),
        ({"logit_scale": 0.5}, "`logit_scale` is 0.5"),
        ({"llama_4_scaling": {"beta": 0.1}}, "`llama_4_scaling`"),
        ({"transformers_weights": "other.safetensors"}, "`transformers_weights`"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "`full_attention`"),
        ({"rope_scaling": {"type": "dynamic", "alpha": 1000.0}}, "`alpha`"),
        ({"rope_scaling": YARN | {"apply_yarn_scaling": False}}, "`apply_yarn_scaling`"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4, "adapter": {"rank": 8}}}, "`adapter`"),
    ],
)
def test_a_setting_that_we_cannot_honour_is_refused(folder, settings, message):
    edit_json(folder / "config.json", **settings)
    assert_refused(folder, message)


@pytest.mark.parametrize("name", ["LLaMAForCausalLM", "MistralForCausalLM", "FSDPLlamaForCausalLM"])
def test_settings_that_change_nothing_are_accepted(folder, name):
    edit_json(folder / "config.json", architectures=[name], is_causal=True, logit_scale=1.0, llama_4_scaling=None)
    assert len(load_model(folder).blocks) == 4


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_layer_types_choose_the_layers_that_slide(tmp_path, architecture):
    write_tiny_model(tmp_path, architecture)
    edit_json(tmp_path / "config.json", sliding_window=8, layer_types=["full_attention", "sliding_attention"])
    assert [block.key_values.window for block in load_model(tmp_path).attentions] == [None, 8]


def test_dual_chunk_attention_ends_the_context_where_it_would_begin(folder):
    edit_json(folder / "config.json", dual_chunk_attention_config={"chunk_size": 1024, "local_size": 24})
    assert load_model(folder).context_length == 1000


@pytest.mark.parametrize("top_level", [{}, {"original_max_position_embeddings": 512}])
def test_scaling_added_beside_rope_parameters_keeps_the_base(folder, top_level):
    edit_json(folder / "config.json", rope_parameters=YARN | {"rope_theta": 1e6}, **top_level)
    expected = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(folder)).rotary_emb
    edit_json(folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 1e6}, rope_scaling=YARN)
    rope = load_model(folder).attentions[0].rope
    np.testing.assert_allclose(rope.frequencies, expected.inv_freq, rtol=2e-6)
    assert rope.gain == pytest.approx(expected.attention_scaling)


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize(
    ("size", "pattern", "windows"),
    [(8, None, [8, 8, 8]), (0, None, [None] * 3), (8, 2, [8, None, 8]), (8, [False, True, True], [None, 8, 8])],
)
def test_a_gguf_file_s_sliding_window_is_honoured(tmp_path, architecture, size, pattern, windows):
    key = f"{architecture}.attention.sliding_window"
    model = tiny_model(architecture, num_hidden_layers=3)
    path = write_gguf(tmp_path / "m.gguf", model, metadata={key: size, f"{key}_pattern": pattern})
    assert [block.key_values.window for block in load_model(path).attentions] == windows


def test_a_gguf_file_s_attention_factor_is_honoured(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", tiny_model(), metadata={"llama.rope.scaling.attn_factor": 1.5})
    assert load_model(path).attentions[0].rope.gain == 1.5


@pytest.mark.parametrize(
    ("key", "value", "neutral"),
    [
        ("attention.causal", False, True),
        ("attention.max_alibi_bias", 8.0, 0.0),
        ("attention.scale", 0.5, 0.0),
        ("final_logit_softcapping", 30.0, 0.0),
        ("logit_scale", 0.25, 1.0),
        ("rope.scaling.yarn_log_multiplier", 0.5, 0.0),
    ],
)
def test_a_gguf_key_that_we_cannot_honour_is_refused(tmp_path, key, value, neutral):
    model = tiny_model(num_hidden_layers=1)
    assert_refused(write_gguf(tmp_path / "m.gguf", model, metadata={f"llama.{key}": value}), f"`llama.{key}`")
    load_model(write_gguf(tmp_path / "m.gguf", model, metadata={f"llama.{key}": neutral}))


def test_a_gguf_tensor_that_would_go_unused_is_refused(tmp_path):
    model = tiny_model("qwen2")
    model.lm_head.bias = torch.nn.Parameter(torch.ones(320), requires_grad=False)
    assert_refused(write_gguf(tmp_path / "m.gguf", model), r"tensor output\.bias is not supported")


def test_a_gguf_file_s_tokenizer_settings_are_honoured(tmp_path):
    metadata = {"add_bos_token": True, "add_eos_token": True, "suppress_tokens": [7, 9], "fim_sep_token_id": 5}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
    assets = load_text_assets(write_gguf(tmp_path / "m.gguf", tiny_model(), metadata=metadata))
    assert assets.tokenizer.encode("").ids == [1, 2]
    assert assets.eos_token_ids == {0, 2, 5}
    assert assets.generation_defaults == {"suppress_tokens": [7, 9]}


def test_without_a_file_of_its_own_generation_is_set_by_config_json(folder):
    edit_json(folder / "config.json", do_sample=True, temperature=0.5, suppress_tokens=[7])
    assert "temperature" not in load_text_assets(folder).generation_defaults
    (folder / "generation_config.json").unlink()
    assert load_text_assets(folder).generation_defaults == {
        "do_sample": True,
        "temperature": 0.5,
        "suppress_tokens": [7],
    }


def test_the_operator_s_generation_config_adds_its_ends(folder, tmp_path):
    edit_json(tmp_path / "generation_config.json", eos_token_id=[9])
    config = EngineConfig(model=str(folder), generation_config=str(tmp_path))
    assert load_model_text(folder, config, None).eos_token_ids == {2, 9}


@pytest.mark.parametrize("depth", [300, 900, 100_000])
@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"])
def test_deep_nesting_is_refused_in_a_line(folder, name, depth):
    (folder / name).write_text(f'{{"top_k": {"[" * depth}{"]" * depth}, {(folder / name).read_text()[1:]}')
    with pytest.raises(CheckpointError, match=name):
        load_text_assets(folder)


def test_deep_nesting_in_a_safetensors_header_is_refused_in_a_line(folder):
    header = b'{"__metadata__": ' + b"[" * 100_000 + b"]" * 100_000 + b"}"
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert_refused(folder, "has a damaged header")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_with_a_byte_order_mark_open(folder, encoding):
    expected = json.loads((folder / "generation_config.json").read_text())
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding)
    assets = load_text_assets(folder)
    assert (assets.chat_templates, assets.generation_defaults) == ({"default": CHAT_TEMPLATE}, expected)
    assert len(load_model(folder).blocks) == 4
