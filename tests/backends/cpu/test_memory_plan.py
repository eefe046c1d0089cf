import pytest

from headrace.backends.cpu.memory_plan import WORKING_BYTES, plan_pools
from headrace.backends.memory import Demand, Pools
from headrace.config import EngineConfig
from headrace.errors import ConfigError

GIB, MIB = 1 << 30, 1 << 20
BESIDE_POOLS = GIB + WORKING_BYTES
WITH_STATES = Pools(pages=MIB, states=16 * MIB)


def pools(free, sizes, sequence_pages=100, **settings):
    """For 1 GiB of weights."""
    config = EngineConfig(model="m", **settings)
    demand = Demand(sizes, 16, None, 256, config.max_num_seqs)
    return plan_pools(config, GIB, demand, 16 * sequence_pages, free + BESIDE_POOLS)


def pages(free, sequence_pages=100, **settings):
    return pools(free, Pools(MIB), sequence_pages, **settings).pages


def test_the_default_kv_cache_is_4_gib_or_one_sequence_within_half_of_what_is_free():
    assert pages(60 * GIB) == 4096
    assert pages(60 * GIB, sequence_pages=5000) == 5000
    assert pages(2 * GIB, sequence_pages=5000) == 1024
    assert pages(2 * GIB, sequence_pages=1500, max_model_len=24000) == 1500
    assert pages(2 * GIB, kv_cache_memory_bytes=10 * MIB) == 10


def test_what_cannot_fit_is_refused_with_both_numbers():
    with pytest.raises(ConfigError, match=r"needs 1\.3 GiB of memory, but 768 MiB is free: drop --quantization none"):
        pages(-GIB // 2, quantization="none")
    with pytest.raises(ConfigError, match=r"is 3\.0 GiB, but only 2\.0 GiB is free"):
        pages(2 * GIB, kv_cache_memory_bytes=3 * GIB)
    with pytest.raises(ConfigError, match="one page"):
        pages(2 * GIB, kv_cache_memory_bytes=5)


def test_an_engine_with_a_limit_of_its_own_uses_all_of_it():
    assert pages(60 * GIB, engine_memory_bytes=BESIDE_POOLS + 10 * GIB) == 10240
    assert pages(GIB, engine_memory_bytes=BESIDE_POOLS + 10 * GIB) == 1024
    with pytest.raises(ConfigError, match=r"needs 1\.3 GiB of memory, but engine_memory_bytes is 1\.0 GiB"):
        pages(60 * GIB, engine_memory_bytes=GIB)


def test_a_model_that_remembers_nothing_needs_nothing_spare():
    assert pools(0, Pools(0)) == Pools(0)


@pytest.mark.parametrize("free,states", [(60 * GIB, 128), (8 * GIB, 64)])
def test_a_very_long_context_leaves_room_for_the_states_of_many_sequences(free, states):
    planned = pools(free, WITH_STATES, sequence_pages=4000)
    assert planned.states >= states
    assert planned.total(WITH_STATES) <= free // 2


def test_a_length_that_was_asked_for_comes_before_states():
    assert pools(4 * GIB, WITH_STATES, sequence_pages=4000, max_model_len=64000) == Pools(pages=4000, states=4)


def test_a_cache_too_small_for_states_is_refused():
    assert pools(GIB, WITH_STATES, kv_cache_memory_bytes=65 * MIB) == Pools(pages=1, states=4)
    with pytest.raises(ConfigError, match=f"with the fewest states takes {65 * MIB}"):
        pools(GIB, WITH_STATES, kv_cache_memory_bytes=64 * MIB)
