"""Adapters on both back ends, against PEFT."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from headrace.backends.adapter_room import adapter_bytes
from headrace.config import EngineConfig
from headrace.errors import CheckpointError
from headrace.models.load import load_model
from headrace.registry.needs import measure
from tests.backends.cpu.conftest import instruction_set  # noqa: F401 (a fixture)
from tests.support.backends.adapted import TOLERANCE, cpu_logits, cpu_with, torch_error, torch_with
from tests.support.backends.native import Track, backend_logits, cpu_backend, step_logits
from tests.support.backends.torch_backend import error_in_logits, scoring_chunk
from tests.support.models.adapters import write_adapter
from tests.support.models.checkpoint_tools import relative_error
from tests.support.models.families import FAMILIES, TOKENS
from tests.support.models.gguf_models import write_gguf
from tests.support.models.quantized_models import write_gptq
from tests.support.models.tiny_models import VOCAB_SIZE, reference_logits, tiny_model

SENTENCE = "When the gate is open the stream is strong, and the stones grind the grain into flour. "
_USUAL = ("llama", "phi3", "gpt2", "qwen3_5_moe", "gemma4_e2b", "lfm2")  # each reads its linears in another way
each_family = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in _USUAL else pytest.mark.full) for name in FAMILIES]
)


@each_family
def test_both_back_ends_give_pefts_logits_and_the_base_keeps_its_own(adapted, name):
    model, base, adapter, expected = adapted(name)
    plain = reference_logits(model, TOKENS)
    assert relative_error(plain, expected) > 10 * TOLERANCE

    backend = cpu_with(base, adapter)
    assert relative_error(cpu_logits(backend), expected) < TOLERANCE
    assert relative_error(cpu_logits(backend, None), plain) < TOLERANCE
    backend = torch_with(base, adapter)
    assert torch_error(backend, 0, expected) < TOLERANCE
    assert torch_error(backend, None, plain) < TOLERANCE


@pytest.mark.parametrize(
    "config",
    [
        {"use_rslora": True, "lora_alpha": 4},
        {"rank_pattern": {"k_proj": 3, r"layers\.1\.mlp\..*": 16}, "alpha_pattern": {"^model.layers.0.mlp.up_proj": 2}},
        {"target_modules": ["v_proj", "gate_proj"], "layers_to_transform": [1], "r": 1, "lora_alpha": 1},
    ],
)
def test_pefts_settings_are_followed_in_a_place_that_held_another(adapted, tmp_path, config):
    model, base, earlier, _ = adapted()
    expected = reference_logits(write_adapter(tmp_path, model, **config), TOKENS)
    backend = cpu_with(base, earlier)
    backend.load_adapter(0, str(tmp_path))
    assert relative_error(cpu_logits(backend), expected) < TOLERANCE
    backend = torch_with(base, earlier)
    backend.load_adapter(0, str(tmp_path))
    assert torch_error(backend, 0, expected) < TOLERANCE


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe"])
def test_the_bits_are_the_same_whatever_adapters_run_beside(adapted, name, instruction_set):  # noqa: F811
    _, base, adapter, expected = adapted(name)
    assert relative_error(cpu_logits(cpu_with(base, adapter)), expected) < TOLERANCE
    alone = cpu_logits(cpu_with(base, adapter, quantization="int8"))
    plain = backend_logits(cpu_backend(base, threads=1, kv_cache_memory_bytes=16 << 20), TOKENS)

    backend = cpu_with(base, adapted(name, 1).adapter, adapter, quantization="int8", threads=2)
    ours, of_base, of_other, of_same = (Track(backend, TOKENS, place) for place in range(4))
    rows = []
    base_rows = []
    for size in (1, 17, 2, 1, 23, 7, 1, 18):
        chunks = [
            replace(of_same.next_chunk(2), adapter=1),
            replace(of_other.next_chunk(1), adapter=0),
            replace(ours.next_chunk(size), adapter=1),
            of_base.next_chunk(size),
        ]
        logits = step_logits(backend, chunks)
        rows.append(logits[3 : 3 + size])
        base_rows.append(logits[3 + size :])
    np.testing.assert_array_equal(np.concatenate(rows), alone)
    np.testing.assert_array_equal(np.concatenate(base_rows), plain)


def test_adapters_share_a_step_on_pytorch(adapted):
    model, base, first, first_logits = adapted()
    backend = torch_with(base, first, adapted(seed=1).adapter)
    tokens = TOKENS[:20]
    chunk = scoring_chunk(backend, tokens, 0, len(tokens), VOCAB_SIZE)
    chunks = [replace(chunk, pages=[page], adapter=place) for page, place in enumerate([1, None, 0])]
    rows = np.array([drawn.logprobs.top_logprobs for drawn in backend.step([], chunks)]).reshape(3, len(tokens), -1)
    all_expected = [adapted(seed=1).logits, reference_logits(model, TOKENS), first_logits]
    for actual, expected in zip(rows, all_expected, strict=True):
        assert error_in_logits(actual, expected[: len(tokens)]) < TOLERANCE


@pytest.mark.full
@pytest.mark.parametrize("name", ["phi3", "qwen3_5_moe"])
def test_ranks_share_an_adapter_and_all_refuse_a_wrong_one(adapted, name):
    _, base, adapter, expected = adapted(name)
    backend = torch_with(base, adapter, tensor_parallel_size=2)
    try:
        with pytest.raises(CheckpointError, match="matches no linear"):
            backend.load_adapter(1, str(adapted("gpt2").adapter))
        assert torch_error(backend, 0, expected) < TOLERANCE
    finally:
        backend.close()


@pytest.mark.parametrize("kind", ["F32", "Q4_0", "GPTQ"])
def test_a_peft_adapter_goes_over_a_quantised_or_permuted_base(tmp_path, kind):
    model = tiny_model()
    base = tmp_path / "base"
    if kind == "GPTQ":
        write_gptq(base, model, desc_act=True)
    else:
        write_gguf(base, model, kind)
    expected = reference_logits(write_adapter(tmp_path / "adapter", model), TOKENS)
    assert torch_error(torch_with(base, tmp_path / "adapter"), 0, expected) < TOLERANCE

    backend = cpu_with(base, tmp_path / "adapter")
    of_base = relative_error(cpu_logits(backend, None), reference_logits(model, TOKENS))  # from rounded activations
    assert relative_error(cpu_logits(backend), expected) < max(2 * of_base, TOLERANCE) < 0.1


def test_units_that_are_kept_exact_get_their_part_of_the_adapter(adapted, tmp_path):
    model = copy.deepcopy(adapted().model)
    for layer in model.model.layers:
        layer.mlp.up_proj.weight[5:9] *= 12
        layer.mlp.down_proj.weight[:, 5:9] /= 12
    model.save_pretrained(tmp_path / "base")
    with_adapter = write_adapter(tmp_path / "adapter", model)
    for layer in with_adapter.base_model.model.model.layers:  # so that these units are most of what it adds
        layer.mlp.up_proj.lora_B["default"].weight[5:9] *= 12
        layer.mlp.gate_proj.lora_B["default"].weight[5:9] *= 4
    with_adapter.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)

    backend = cpu_with(tmp_path / "base", tmp_path / "adapter", quantization="int8")
    assert backend.program.op_names.count("adapters") == 2 * 6
    with torch.no_grad():
        expected = reference_logits(with_adapter, TOKENS)
    assert relative_error(cpu_logits(backend), expected) < 0.08


@pytest.mark.full
def test_a_real_model_gives_pefts_logits(real_folder, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(real_folder, dtype=torch.float32).requires_grad_(False)
    tokens = transformers.AutoTokenizer.from_pretrained(real_folder).encode(SENTENCE * 3)[:48]
    expected = reference_logits(write_adapter(tmp_path, model, r=16, lora_alpha=16), tokens)
    plain = reference_logits(model, tokens)
    assert relative_error(plain, expected) > 0.1
    for quantization in ("none", "int8"):
        backend = cpu_with(real_folder, tmp_path, quantization=quantization)
        of_base = relative_error(cpu_logits(backend, None, tokens), plain)
        assert relative_error(cpu_logits(backend, 0, tokens), expected) < max(2 * of_base, TOLERANCE)


def test_the_room_for_adapters_counts_in_the_budget_and_bounds_what_they_take(adapted):
    base = adapted().base
    plain = EngineConfig(model=str(base), backend="cpu", engine_memory_bytes=400 << 20)
    config = EngineConfig(model=str(base), backend="cpu", enable_lora=True, max_loras=64, max_lora_rank=64)
    room = adapter_bytes(config, load_model(base))
    sides = 2 * (256 + 192 + 192 + 256 + 3 * 384)
    assert room == 64 * 64 * sides * 2
    assert measure(config, base).least - measure(EngineConfig(model=str(base), backend="cpu"), base).least == room
    assert torch_with(base, max_loras=64, max_lora_rank=64).transformer.adapters.bytes == 2 * room  # in float32

    sizes = {"engine_memory_bytes": plain.engine_memory_bytes, "threads": 1}
    with_room = cpu_backend(base, enable_lora=True, max_loras=64, max_lora_rank=64, **sizes)
    assert with_room.info.page_count < cpu_backend(base, **sizes).info.page_count
