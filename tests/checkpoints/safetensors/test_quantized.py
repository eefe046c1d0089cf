import json

import numpy as np
import pytest
import torch

from headrace.checkpoints import tensor
from headrace.errors import CheckpointError
from headrace.models.load import load_model
from tests.support.models.checkpoint_tools import (
    assert_holds_weights_of,
    dequantize,
    edit_json,
    edit_tensors,
    projections,
)
from tests.support.models.quantized_models import (
    pack_gptq,
    round_to_groups,
    write_awq,
    write_compressed_tensors,
    write_gptq,
    write_packed,
)
from tests.support.models.tiny_models import tiny_model

UP = "model.layers.0.mlp.up_proj"


@pytest.fixture
def reference():
    return tiny_model("qwen2", num_hidden_layers=1)


def edit_quantization(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=settings | changes)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("sym", [True, False])
@pytest.mark.parametrize(("group_size", "desc_act"), [(32, False), (64, True), (-1, False), (48, True), (1024, False)])
def test_gptq_keeps_every_weight_exactly(tmp_path, reference, bits, version, sym, group_size, desc_act):
    write_gptq(tmp_path, reference, bits=bits, group_size=group_size, sym=sym, desc_act=desc_act, version=version)
    model = load_model(tmp_path)
    assert_holds_weights_of(model, reference)
    up = projections(model)[UP].weight
    assert (up.form.bits, up.form.offset is None, up.group_index() is not None) == (bits, sym, desc_act)


@pytest.mark.parametrize("group_size", [32, 128, -1])
def test_awq_keeps_every_weight_exactly(tmp_path, reference, group_size):
    assert_holds_weights_of(load_model(write_awq(tmp_path, reference, group_size=group_size)), reference)


def test_columns_are_read_across_many_windows(tmp_path, reference, monkeypatch):
    monkeypatch.setattr(tensor, "_WINDOW_BYTES", 3000)
    assert_holds_weights_of(load_model(write_gptq(tmp_path, reference, sym=False)), reference)


@pytest.mark.parametrize(
    ("preset", "settings", "bits"),
    [
        ("W4A16", {}, 4),
        ("W4A16", {"scale_dtype": torch.bfloat16, "group_size": 32}, 4),
        ("W4A16", {"strategy": "channel", "group_size": None}, 4),
        ("W4A16_ASYM", {"group_size": 64}, 4),
        ("W8A16", {}, 8),
        ("W8A16", {"symmetric": False}, 8),
        ("W8A8", {"scale_dtype": torch.bfloat16}, 8),
        ("W8A8", {"strategy": "tensor"}, 8),
        ("W8A8", {"symmetric": False}, 8),
    ],
)
def test_compressed_tensors_equal_what_their_library_unpacks(tmp_path, reference, preset, settings, bits):
    model = load_model(write_compressed_tensors(tmp_path, reference, preset, **settings))
    assert_holds_weights_of(model, reference)
    assert projections(model)[UP].weight.form.bits == bits
    assert model.head.weight.form == "float32"


def test_compressed_tensors_follow_a_stored_group_index(tmp_path, reference):
    write_compressed_tensors(tmp_path, reference, "W4A16", group_size=32)
    in_order = projections(load_model(tmp_path))[UP].weight.read(0, 256)
    groups = torch.arange(128, dtype=torch.int32) % 4
    edit_tensors(tmp_path, {f"{UP}.weight_g_idx": groups})
    expected = in_order.scale.base[:, groups] * (in_order.codes.astype(np.float32) - 8)
    np.testing.assert_array_equal(dequantize(projections(load_model(tmp_path))[UP].weight), expected)


def test_gptq_layers_may_each_have_their_own_settings(tmp_path, reference):
    def pack(name, weight):
        if name.endswith("o_proj"):
            return None
        rounded = round_to_groups(weight, *((8, 64) if "mlp" in name else (4, 32)), symmetric="mlp" not in name)
        return rounded, pack_gptq(rounded)

    dynamic = {r"-:.*o_proj": {}, r"+:.*mlp.*": {"bits": 8, "group_size": 64, "sym": False}}
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "dynamic": dynamic}
    assert_holds_weights_of(load_model(write_packed(tmp_path, reference, pack, config)), reference)


def test_an_old_autogptq_export_opens(tmp_path, reference):
    write_gptq(tmp_path, reference)
    edit_json(tmp_path / "config.json", remove=["quantization_config"])
    edit_json(tmp_path / "quantize_config.json", bits=4, group_size=32)
    edit_tensors(tmp_path, {f"{UP}.bias": torch.zeros(256).half(), f"{UP}.g_idx": None})
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    assert_holds_weights_of(load_model(tmp_path), reference)


def test_an_old_awq_export_opens(tmp_path, reference):
    write_awq(tmp_path, reference)
    edit_json(tmp_path / "config.json", remove=["quantization_config"])
    edit_json(tmp_path / "quant_config.json", w_bit=4, q_group_size=32, version="GEMM", zero_point=True)
    assert_holds_weights_of(load_model(tmp_path), reference)


def write_w4a16(folder, model):
    return write_compressed_tensors(folder, model, "W4A16")


@pytest.mark.parametrize(
    ("write", "changes", "message"),
    [
        (write_gptq, {"bits": 3}, r"config.json .* 3 - at `\$.bits`"),
        (write_gptq, {"checkpoint_format": "marlin"}, "config.json .*'marlin'"),
        (write_gptq, {"is_marlin_format": True}, "config.json .*Marlin"),
        (write_gptq, {"checkpoint_format": "gptq_v2"}, "qzeros is not symmetric"),
        (write_gptq, {"group_size": 64}, r"q_proj.qzeros has shape \[4, 16\]"),
        (write_gptq, {"quant_method": "bitsandbytes"}, "config.json: quantisation 'bitsandbytes' is not supported"),
        (write_awq, {"version": "gemv"}, "config.json .*'gemv'"),
        (write_w4a16, {"format": "marlin-24"}, "config.json .*'marlin-24'"),
        (write_w4a16, {"transform_config": {"config_groups": {}}}, "config.json .*transform_config"),
        (write_w4a16, {"sparsity_config": {"format": "sparse-bitmask"}}, "config.json .*sparse"),
    ],
)
def test_a_layout_that_would_be_misread_is_refused(tmp_path, reference, write, changes, message):
    edit_quantization(write(tmp_path, reference), **changes)
    with pytest.raises(CheckpointError, match=message):
        load_model(tmp_path)


def test_a_group_index_out_of_range_is_refused(tmp_path, reference):
    edit_tensors(write_gptq(tmp_path, reference), {f"{UP}.g_idx": torch.arange(128, dtype=torch.int32)})
    with pytest.raises(CheckpointError, match="g_idx does not put the inputs in groups of 32"):
        load_model(tmp_path)


def test_a_file_that_shrinks_during_loading_is_reported(tmp_path, reference):
    model = load_model(write_gptq(tmp_path, reference))
    (tmp_path / "model.safetensors").write_bytes(b"0")
    for matrix in (model.embedding.tokens, projections(model)[UP].weight):
        with pytest.raises(CheckpointError, match="is cut off"):
            matrix.read(0, 32)
