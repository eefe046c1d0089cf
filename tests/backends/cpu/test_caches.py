"""The memory that the CPU back end's pools take."""

import random

import psutil
import pytest

from headrace.backends.cpu import kernels
from headrace.backends.fit import engine_bytes
from headrace.backends.interface import Chunk, StateMove
from headrace.config import EngineConfig
from headrace.engine.engine import Engine
from headrace.models.load import outline_model
from tests.support.backends.ledger import request, run_to_end
from tests.support.backends.native import cpu_backend
from tests.support.models.families import write_family

MIB = 1 << 20


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    write_family(folder, "qwen3_5")
    return folder


def test_a_context_of_32_windows_takes_under_a_quarter_of_the_memory(tmp_path):
    length = 32 * 512
    shape = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16, "hidden_size": 64}
    write_family(tmp_path, "gemma3", sliding_window=512, max_position_embeddings=length, **shape)
    without_freeing = length // kernels.PAGE_SIZE * kernels.KvCache.page_bytes([(1, 16)] * 6)
    settings = {"kv_cache_memory_bytes": without_freeing // 4, "max_model_len": length, "threads": 1}
    engine = Engine(EngineConfig(model="test", **settings), cpu_backend(tmp_path, **settings))

    prompt = random.Random(0).choices(range(3, 300), k=length - 2)
    assert run_to_end(engine, request(0, prompt, 2))[0, 0][-1].finish_reason == "length"
    assert engine.stats().computed_tokens == length - 1


def test_state_slots_take_no_memory_until_they_are_used(hybrid):
    before = psutil.Process().memory_info().rss
    backend = cpu_backend(hybrid, threads=1, kv_cache_memory_bytes=1024 * MIB, max_num_seqs=4096)
    assert backend.info.state_count > 4096
    backend.step([], [Chunk([1, 2, 3], 0, [0], [], states=StateMove(None, 0))])
    assert psutil.Process().memory_info().rss - before < 100 * MIB


def test_without_speculation_states_keep_no_room_for_drafts(hybrid):
    with_drafts = cpu_backend(hybrid, kv_cache_memory_bytes=4 * MIB).info
    without = cpu_backend(hybrid, kv_cache_memory_bytes=4 * MIB, speculation=False).info
    assert (with_drafts.max_draft, without.max_draft) == (7, 0)
    assert without.state_count > with_drafts.state_count


def test_a_bad_page_table_is_refused_before_any_state_changes(hybrid):
    backend = cpu_backend(hybrid, threads=1)
    backend.step([], [Chunk([1, 2, 3], 0, [0], [], states=StateMove(None, 0))])
    good = Chunk([4], 3, [0], [], states=StateMove(0, 0))
    with pytest.raises(ValueError, match="too short"):
        backend.step([], [good, Chunk([5] * 17, 0, [1], [], states=StateMove(None, 1))])
    assert backend.step([], [good]) == []  # which a state that had moved on would refuse


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma4_e2b", "gpt_oss"])
def test_the_memory_that_an_outline_asks_for_holds_the_sequence(tmp_path, family):
    write_family(tmp_path, family)
    for quantization in (None, "none"):
        config = EngineConfig(model="test", backend="cpu", device="cpu", quantization=quantization)
        limit = engine_bytes(config, outline_model(tmp_path), 1000)
        backend = cpu_backend(tmp_path, engine_memory_bytes=limit, quantization=quantization)
        assert Engine(config, backend).max_model_len >= 1000


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen3_moe"])
def test_the_memory_that_an_outline_asks_for_holds_a_cache_of_a_given_size(tmp_path, family):
    """Their routers and gates stay in floats, and take more than the other matrices."""
    write_family(tmp_path, family)
    config = EngineConfig(model="test", backend="cpu", device="cpu", kv_cache_memory_bytes=4 * MIB)
    limit = engine_bytes(config, outline_model(tmp_path), 1000)
    shared = cpu_backend(tmp_path, engine_memory_bytes=limit, kv_cache_memory_bytes=4 * MIB)
    assert shared.info.page_count == cpu_backend(tmp_path, kv_cache_memory_bytes=4 * MIB).info.page_count
