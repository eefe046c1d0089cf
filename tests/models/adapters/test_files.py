"""Adapters as people save them, and those that are refused."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.checkpoints.adapters.files import find_adapter
from headrace.errors import CheckpointError
from headrace.models.adapters.adapter import Adapter
from headrace.models.load import load_model
from tests.support.backends.adapted import cpu_logits, cpu_with
from tests.support.models.adapters import write_adapter
from tests.support.models.checkpoint_tools import edit_json, relative_error
from tests.support.models.gguf_models import write_gguf
from tests.support.models.tiny_models import tiny_model

LAYER = "base_model.model.model.layers.0"
DOWN = f"{LAYER}.self_attn.q_proj.lora_A.weight"
UP = f"{LAYER}.self_attn.q_proj.lora_B.weight"


@pytest.fixture
def folder(adapted, tmp_path):
    return shutil.copytree(adapted().adapter, tmp_path / "adapter")


@pytest.fixture
def refuses(adapted):
    def check(path, cause, max_rank=16):
        with pytest.raises(CheckpointError, match=cause):
            cpu_with(adapted().base, find_adapter(str(path)).path, max_lora_rank=max_rank)

    return check


def edit(folder, change):
    file = folder / "adapter_model.safetensors"
    tensors = change({name: tensor.clone() for name, tensor in load_file(file).items()})
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, file)


def pair(layer, outputs=128, inputs=128):
    return {f"{layer}.lora_A.weight": torch.ones(8, inputs), f"{layer}.lora_B.weight": torch.ones(outputs, 8)}


@pytest.mark.parametrize(
    "prefix",
    [
        "base_model.model.model.language_model.",
        "base_model.model.language_model.model.",
        "base_model.model._orig_mod.model.",
        "base_model.model.",
        "model.",
    ],
)
def test_a_wrappers_prefix_and_its_towers_change_nothing(adapted, folder, prefix):
    tower = pair("base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj")
    edit(folder, lambda old: {name.replace("base_model.model.model.", prefix): old[name] for name in old} | tower)
    backend = cpu_with(adapted().base, adapted().adapter, folder)
    np.testing.assert_array_equal(cpu_logits(backend, 1), cpu_logits(backend, 0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_types_and_settings_from_other_editors_open(adapted, folder, dtype):
    edit(folder, lambda old: {name: tensor.to(dtype) for name, tensor in old.items()})
    settings = {"r": 8, "lora_alpha": 12.0, "rank_pattern": None, "modules_to_save": [], "note": "mine"}
    (folder / "adapter_config.json").write_text(json.dumps(settings), "utf-16")
    path = find_adapter(str(folder / "adapter_model.safetensors")).path
    assert relative_error(cpu_logits(cpu_with(adapted().base, path)), adapted().logits) < 0.02


def test_factors_beyond_float16_keep_their_product(adapted, folder):
    edit(folder, lambda old: {name: old[name] * (2**24 if "lora_A" in name else 2**-24) for name in old})
    backend = cpu_with(adapted().base, adapted().adapter, folder)
    np.testing.assert_array_equal(cpu_logits(backend, 1), cpu_logits(backend, 0))


@pytest.mark.parametrize(
    "setting",
    [
        {"peft_type": "IA3"},
        {"use_dora": True},
        {"use_qalora": True},
        {"use_bdlora": {"nblocks": 2}},
        {"arrow_config": {"top_k": 3}},
        {"bias": "all"},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"]},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"trainable_token_indices": [5]},
        {"alora_invocation_tokens": [5, 6]},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "loftq"},
        {"lora_alpha": "much"},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_feature_that_we_lack_is_refused_by_name(folder, refuses, setting):
    edit_json(folder / "adapter_config.json", **setting)
    refuses(folder, next(iter(setting)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (pair("base_model.model.model.layers.2.self_attn.q_proj"), r"layers\.2.* matches no linear layer"),
        (pair("base_model.model.decoder.layers.0.self_attn.q_proj"), r"decoder.* matches no linear layer"),
        (pair("base_model.model.lm_head", 320), "lm_head.* adapts the embedding, the head or an expert"),
        (pair(f"{LAYER}.self_attn.qkv_proj", 256), "another tensor adapts too"),
        (pair("model.layers.0.self_attn.q_proj"), "another tensor adapts too"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(8, 4)}, "lora_embedding_A is not supp"),
        ({UP: None}, "lacks the other half"),
        ({UP: torch.ones(96, 8)}, r"\[96, 128\], but the model's is \[128, 128\]"),
        ({UP: torch.ones(128, 4)}, "does not go with"),
        ({UP: torch.ones(128, 4), DOWN: torch.ones(4, 128)}, "has rank 4, but adapter_config.json says 8"),
        ({UP: torch.full((128, 8), torch.nan)}, "not finite"),
        ({DOWN: torch.full((8, 128), torch.inf)}, "not finite"),
        ({UP: torch.ones(128, 8, dtype=torch.int64)}, "is of type"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(folder, refuses, changes, cause):
    edit(folder, lambda old: old | changes)
    refuses(folder, cause)


def test_what_is_no_usable_adapter_is_refused(adapted, folder, refuses, tmp_path):
    refuses(folder, "has rank 8, but max_lora_rank is 4", max_rank=4)
    refuses(adapted().base, r"adapter_model\.safetensors is missing")
    refuses(write_gguf(tmp_path / "model.gguf", tiny_model()), "is not an adapter")
    refuses("no such thing", "is not a folder, a file or a hub name")
    refuses("\0", "is not a folder")
    edit(folder, lambda old: pair("base_model.model.visual.blocks.0.attn.proj"))
    refuses(folder, "matches no tensor of the model")
    edit_json(folder / "adapter_config.json", rank_pattern={"(": 1})
    refuses(folder, "no regular expression")
    (folder / "adapter_config.json").unlink()
    refuses(folder, r"adapter_config\.json is missing")
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    refuses(folder, "pickled")


def test_an_adapter_on_experts_is_refused(adapted, tmp_path):
    model, base, adapter, _ = adapted("qwen3_5_moe")
    write_adapter(tmp_path / "stacked", model, target_modules=[], target_parameters=["mlp.experts.down_proj"])
    with pytest.raises(CheckpointError, match="target_parameters"):
        Adapter(tmp_path / "stacked", load_model(base), 16)
    apart = shutil.copytree(adapter, tmp_path / "apart")
    edit(apart, lambda old: old | pair(f"{LAYER}.mlp.experts.0.up_proj", 64))
    with pytest.raises(CheckpointError, match="or an expert"):
        Adapter(apart, load_model(base), 16)


def test_the_digest_is_of_the_contents_and_not_of_the_place(adapted, folder):
    first = find_adapter(str(folder))
    assert first.digest == find_adapter(str(adapted().adapter)).digest
    (folder / "adapter_config.json").chmod(0o600)
    first.check_unchanged()
    edit_json(folder / "adapter_config.json", lora_alpha=13)
    assert find_adapter(str(folder)).digest != first.digest
    with pytest.raises(CheckpointError, match="have changed"):
        first.check_unchanged()
