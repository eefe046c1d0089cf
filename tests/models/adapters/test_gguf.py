"""Adapters from llama.cpp's own converter, and either format over the other."""

import shutil

import pytest
from scipy.special import logsumexp

from headrace import SamplingParams
from headrace.errors import CheckpointError
from tests.support.backends.adapted import TOLERANCE, cpu_logits, cpu_with, running
from tests.support.models import llama_cpp
from tests.support.models.adapters import write_adapter
from tests.support.models.checkpoint_tools import edit_json, relative_error
from tests.support.models.families import ready_to_convert
from tests.support.models.tiny_models import reference_logits
from tests.support.servers.ollama_store import add_to_store

pytestmark = pytest.mark.full

# Permuted rows, some with no RoPE; matrices that GGUF splits, and keeps fused; reordered heads.
CASES = ["llama", "mixtral", "smollm3", "granite4", "granite4_moe", "phi3", "glm4", "gemma3", "lfm2", "qwen3_5"]


@pytest.fixture
def converted(adapted, tmp_path):
    def convert(name):
        folder = shutil.copytree(adapted(name).base, tmp_path / "model")
        ready_to_convert(folder, name)
        return folder, llama_cpp.convert(folder, tmp_path / "model.gguf", model_name="tiny")

    return convert


@pytest.mark.parametrize("name", [*CASES, "gpt2"])
def test_a_peft_adapter_over_a_gguf_model(adapted, converted, name):
    _, _, adapter, expected = adapted(name)
    assert relative_error(cpu_logits(cpu_with(converted(name)[1], adapter)), expected) < TOLERANCE


@pytest.mark.parametrize("name", CASES)
def test_a_gguf_adapter_over_either_format(adapted, converted, tmp_path, name):
    _, base, adapter, expected = adapted(name)
    folder, gguf_base = converted(name)
    if name.startswith("granite4"):  # so that transformers 5 does not respell `layer_types` for the converter
        edit_json(folder / "config.json", model_type="unknown")
    path = llama_cpp.convert_adapter(adapter, folder, tmp_path / "adapter.gguf")
    assert relative_error(cpu_logits(cpu_with(gguf_base, path)), expected) < TOLERANCE
    assert relative_error(cpu_logits(cpu_with(base, path)), expected) < TOLERANCE


def test_one_for_another_architecture_is_refused(adapted, converted, tmp_path):
    path = llama_cpp.convert_adapter(adapted("qwen2").adapter, adapted("qwen2").base, tmp_path / "adapter.gguf")
    with pytest.raises(CheckpointError, match="for the architecture 'qwen2'"):
        cpu_with(converted("llama")[1], path)


@pytest.mark.parametrize(("name", "cause"), [("gpt2", r"attn_qkv.* of shape \[128, 384\]"), ("granite4", "is unsure")])
def test_what_the_converter_writes_wrongly_is_refused(adapted, tmp_path, name, cause):
    _, base, adapter, _ = adapted(name)
    with pytest.raises(CheckpointError, match=cause):
        cpu_with(base, llama_cpp.convert_adapter(adapter, base, tmp_path / "adapter.gguf"))


def test_ollamas_adapter_layer_is_part_of_its_model_and_of_its_pins(adapted, converted, tmp_path, monkeypatch):
    folder, base = converted("llama")
    with_adapter = write_adapter(tmp_path / "adapter", adapted().model, r=32, lora_alpha=48)
    adapter = llama_cpp.convert_adapter(tmp_path / "adapter", folder, tmp_path / "adapter.gguf", "q8_0")
    add_to_store(tmp_path / "store", "tuned", model=base.read_bytes(), adapter=adapter.read_bytes())
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))

    system = "The river runs to the mill."
    chat = [{"role": "system", "content": system}, {"role": "user", "content": "Why?"}]
    with running("tuned", threads=1, quantization="none", pin_prompt=[system], kv_cache_memory_bytes=16 << 20) as llm:
        (output,) = llm.chat(chat, SamplingParams(temperature=0, max_tokens=1, logprobs=5), use_tqdm=False)
    assert output.num_cached_tokens > 5
    logits = reference_logits(with_adapter, output.prompt_token_ids)[-1]
    alternatives = output.outputs[0].logprobs[0]
    for token, entry in alternatives.items():
        assert entry.logprob == pytest.approx(logits[token] - logsumexp(logits), abs=0.05)
