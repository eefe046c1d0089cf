"""Each family as llama.cpp's converter writes it, against llama.cpp itself and against transformers."""

import functools
import shutil

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file

from headrace.checkpoints.gguf.header import read_header
from headrace.errors import CheckpointError
from headrace.models.load import load_model, outline_model
from tests.models.test_families import EXACT, error_of, write_wrapper
from tests.models.test_families_on_cpu import FLOAT_TOLERANCE, ROUNDING_ALLOWANCE, small_backend, typical_error
from tests.support.backends.native import backend_logits
from tests.support.models import llama_cpp
from tests.support.models.checkpoint_tools import edit_json, relative_error
from tests.support.models.families import FAMILIES, TOKENS, ready_to_convert, rope, write_family
from tests.support.models.interpreter import interpreted_logits
from tests.support.models.tiny_models import reference_logits, tiny_tokenizer

pytestmark = pytest.mark.full
each_family = pytest.mark.parametrize("name", FAMILIES)

# llama.cpp takes GELU from a table of float16.
LLAMA_CPP_TOLERANCE = 2e-3


@pytest.fixture(scope="module")
def converted(written, tmp_path_factory):
    @functools.cache
    def convert(name, kind="F32", **options):
        folder = shutil.copytree(written(name).folder, tmp_path_factory.mktemp(name) / "model")
        ready_to_convert(folder, name)
        return llama_cpp.convert(folder, folder / "model.gguf", kind, model_name="tiny", **options)

    return convert


def rewritten(source, path, keys=None, renames=None, architecture=None, tensors=None):
    """A copy with other keys and tensors (None removes one), with parts of tensors' names replaced, and with towers."""
    reader = gguf.GGUFReader(source)
    old = reader.fields["general.architecture"].contents()
    own = {name.removeprefix(f"{old}."): field for name, field in reader.fields.items() if name.startswith(f"{old}.")}
    writer = gguf.GGUFWriter(path, architecture or old)
    for key, value in ({key: field.contents() for key, field in own.items()} | (keys or {})).items():
        if value is not None:
            writer.add_key_value(f"{writer.arch}.{key}", value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        name = tensor.name
        for part, replacement in (renames or {}).items():
            name = name.replace(part, replacement)
        if name not in (tensors or {}):
            writer.add_tensor(name, tensor.data)
    for name, data in (tensors or {}).items():
        if data is not None:
            writer.add_tensor(name, data)
    for name in ("v.blk.0.attn_q.weight", "mm.0.weight", "a.conv1d.0.weight", "mtp.fc.weight"):
        writer.add_tensor(name, np.ones((2, 2), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "mistral"])  # the converter drops its window
def test_the_file_means_what_it_did_in_transformers(written, converted, name):
    assert error_of(converted(name), written(name).logits) < EXACT
    assert [matrix.shape for matrix in outline_model(converted(name)).matrices] == [
        matrix.shape for matrix in load_model(written(name).folder).matrices
    ]


@each_family
def test_the_cpu_back_end_computes_what_llama_cpp_does(converted, tmp_path, name):
    path = converted(name)
    if name == "gpt_oss":  # llama.cpp rounds the ends of YaRN's ramp, which this family's own code does not
        write_family(tmp_path, name, **rope())
        path = llama_cpp.convert(tmp_path, tmp_path / "model.gguf")
    expected = llama_cpp.logits(path, TOKENS)
    assert relative_error(interpreted_logits(load_model(path), TOKENS), expected) < LLAMA_CPP_TOLERANCE
    assert relative_error(backend_logits(small_backend(path, quantization="none"), TOKENS), expected) < FLOAT_TOLERANCE


@each_family
def test_a_quantised_file_loses_little_more_than_in_llama_cpp(converted, name):
    path = converted(name, "Q8_0")
    ours = typical_error(
        backend_logits(small_backend(path), TOKENS), interpreted_logits(load_model(converted(name)), TOKENS)
    )
    theirs = typical_error(llama_cpp.logits(path, TOKENS), llama_cpp.logits(converted(name), TOKENS))
    assert ours < ROUNDING_ALLOWANCE * theirs


@pytest.mark.parametrize(
    ("name", "option", "fused"),
    [
        ("qwen3_5_moe", "fuse_gate_up_exps", "blk.0.ffn_gate_up_exps.weight"),
        ("qwen3_5", "fuse_qkv", "blk.1.attn_qkv.weight"),
        ("ministral3", "fuse_qkv", "blk.0.attn_qkv.weight"),
        ("gemma4_e2b", "fuse_qkv", "blk.0.attn_qkv.weight"),
        ("qwen2", "fuse_qkv", "blk.0.attn_qkv.bias"),
    ],
)
def test_the_converter_may_fuse_matrices(written, converted, name, option, fused):
    path = converted(name, **{option: True})
    assert fused in {tensor.name for tensor in gguf.GGUFReader(path).tensors}
    assert error_of(path, written(name).logits) < EXACT


@pytest.mark.parametrize("wrapper", ["gemma4", "gemma4_unified", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"])
def test_a_multimodal_model_s_text_converts(tmp_path, wrapper):
    reference = write_wrapper(tmp_path, wrapper)
    if wrapper == "gemma4_unified":
        edit_json(tmp_path / "config.json", moe_intermediate_size=None)  # the converter needs the key
    tiny_tokenizer().save_pretrained(tmp_path)
    path = llama_cpp.convert(tmp_path, tmp_path / "model.gguf")
    assert error_of(path, reference_logits(reference, TOKENS)) < EXACT


def test_longrope_s_long_factors_are_llama_cpp_s(converted):
    expected = llama_cpp.logits(converted("phi3"), TOKENS, context=512)
    assert error_of(converted("phi3"), expected, wanted_context=512) < LLAMA_CPP_TOLERANCE
    assert error_of(converted("phi3"), expected) > 10 * LLAMA_CPP_TOLERANCE


@pytest.mark.parametrize(("name", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_the_largest_gemmas_scale_their_scores_by_another_size(tmp_path, name, layers):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "query_pre_attn_scalar": 8, "num_hidden_layers": layers}
    reference = write_family(tmp_path, name, **sizes)
    path = llama_cpp.convert(tmp_path, tmp_path / "model.gguf")
    assert error_of(path, reference_logits(reference, TOKENS)) < 1e-3  # so many layers gather more rounding


def test_draft_layers_are_passed_over(tmp_path):
    reference = write_family(tmp_path, "glm4_moe", num_hidden_layers=3)
    edit_json(tmp_path / "config.json", num_hidden_layers=2, num_nextn_predict_layers=1)
    del reference.model.layers[2]
    path = llama_cpp.convert(tmp_path, tmp_path / "model.gguf")
    assert "blk.2.attn_q.weight" in {tensor.name for tensor in gguf.GGUFReader(path).tensors}
    assert error_of(path, reference_logits(reference, TOKENS)) < EXACT


# What Ollama's `llama/compat` undoes before llama.cpp reads one of Ollama's own files.
AS_OLLAMA_WRITES = {
    "gemma3": {
        "keys": {
            "context_length": 131072,
            "attention.layer_norm_rms_epsilon": None,
            "rope.freq_base": None,
            "rope.freq_base_swa": None,
            "rope.global.freq_base": 1e4,
            "rope.local.freq_base": 100.0,
            "final_logit_softcapping": 30.0,
            "rope.scaling.type": None,
            "rope.scaling.factor": None,
        }
    },
    "gemma4_moe": {"renames": {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}},
    "gpt_oss": {
        "architecture": "gptoss",
        "keys": {"rope.scaling.type": None, "expert_feed_forward_length": None, "feed_forward_length": None},
        "renames": {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"},
    },
    "lfm2": {"keys": {"feed_forward_length": 12288}, "renames": {"token_embd_norm": "output_norm"}},
    "ministral3": {
        "keys": {
            "attention.temperature_scale": None,
            "rope.scaling.yarn_log_multiplier": None,
            "rope.scaling_beta": 0.3,
            "rope.scaling.mscale_all_dim": 1.0,
        }
    },
    "qwen3_moe": {"keys": {"expert_feed_forward_length": None, "norm_top_k_prob": True}},
    "qwen3_5_moe": {
        "keys": {"attention.head_count_kv": [0, 2, 0, 2], "ssm.v_head_reordered": True, "feed_forward_length": 0},
        "renames": {"ssm_dt.bias": "ssm_dt"},
    },
}


@pytest.mark.parametrize("name", AS_OLLAMA_WRITES)
def test_ollama_s_spellings_mean_the_same(written, converted, tmp_path, name):
    path = rewritten(converted(name), tmp_path / "model.gguf", **AS_OLLAMA_WRITES[name])
    assert error_of(path, written(name).logits) < EXACT


def test_ollama_s_first_files_of_gpt_oss_interleave_gate_and_up(written, converted, tmp_path):
    stored = load_file(written("gpt_oss").folder / "model.safetensors")
    tensors = {}
    for layer in range(2):
        fused = f"model.layers.{layer}.mlp.experts.gate_up_proj"
        tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = stored[fused].mT.contiguous().numpy()
        tensors[f"blk.{layer}.ffn_gate_up_exps.bias"] = stored[f"{fused}_bias"].numpy()
        for part in ("gate_exps.weight", "gate_exps.bias", "up_exps.weight", "up_exps.bias"):
            tensors[f"blk.{layer}.ffn_{part}"] = None
    path = rewritten(converted("gpt_oss"), tmp_path / "model.gguf", **AS_OLLAMA_WRITES["gpt_oss"], tensors=tensors)
    assert error_of(path, written("gpt_oss").logits) < EXACT


@each_family
def test_any_wrong_value_of_any_key_opens_or_is_refused_in_a_line(converted, monkeypatch, name):
    header = read_header(converted(name))
    prefix = f"{header.metadata['general.architecture']}."
    refusals = []
    for key in [key for key in header.metadata if key.startswith(prefix)]:
        for value in (-1, 0, 3, 2**40, 0.5, "wrong", (), (0,), (0, 1, 2, 3, 4, 5), True):
            changed = header._replace(metadata=header.metadata | {key: value})
            monkeypatch.setattr("headrace.checkpoints.gguf.checkpoint.read_header", lambda _, changed=changed: changed)
            try:
                load_model(converted(name))
            except CheckpointError as error:
                refusals.append(str(error))
    assert refusals and not any("\n" in refusal for refusal in refusals)
