"""On the real model, a request's tokens and logprobs are the same bits under any load."""

import random

import pytest

from headrace.backends.cpu import kernels
from headrace.config import EngineConfig
from headrace.engine.engine import Engine
from tests.support.backends.ledger import request, run_to_end
from tests.support.backends.native import cpu_backend

PROMPT = random.Random(0).choices(range(100, 5000), k=140)
PROBES = {
    "greedy": {"logprobs": 5},
    "seeded": {"logprobs": 5, "temperature": 1.0, "top_p": 0.9, "seed": 11, "repetition_penalty": 1.1},
}


@pytest.fixture(scope="module")
def backend(real_folder):
    return cpu_backend(real_folder, threads=2)


@pytest.fixture(params=PROBES, scope="module")
def probe(request):
    return PROBES[request.param]


@pytest.fixture(scope="module")
def alone(backend, probe):
    return answer(engine_on(backend), probe)


def engine_on(backend, **settings):
    return Engine(EngineConfig(model="test", **settings), backend)


def answer(engine, probe, others=(), prompt=PROMPT):
    updates = run_to_end(engine, *others, request(0, prompt, 24, **probe))[0, 0]
    return [(update.tokens, update.logprobs) for update in updates]


def test_among_fifty_others(backend, probe, alone):
    rng = random.Random(1)
    others = [
        request(i, PROMPT[: rng.randrange(140)] + [i] * rng.randint(1, 9), rng.randint(5, 30), temperature=1)
        for i in range(1, 51)
    ]
    assert answer(engine_on(backend), probe, others) == alone


@pytest.mark.parametrize("length", [15, 16, 17, 63, 64, 65])
def test_cold_warm_and_uncached(backend, length):
    engine, uncached = engine_on(backend), engine_on(backend, enable_prefix_caching=False)
    cold = answer(engine, PROBES["greedy"], prompt=PROMPT[:length])
    assert answer(engine, PROBES["greedy"], prompt=PROMPT[:length]) == cold
    assert engine.stats().computed_tokens == length + 23 + 24
    assert answer(uncached, PROBES["greedy"], prompt=PROMPT[:length]) == cold


def test_cached(backend, probe, alone):
    engine = engine_on(backend)
    run_to_end(engine, request(1, [*PROMPT[:101], 7], 1))
    assert answer(engine, probe) == alone


@pytest.mark.parametrize("settings", [{"max_num_batched_tokens": 7}, {"threads": 1}, {"threads": 5}], ids=str)
def test_in_other_chunks_and_on_other_threads(real_folder, probe, alone, settings):
    assert answer(engine_on(cpu_backend(real_folder, **settings)), probe) == alone


def test_preempted(real_folder, probe, alone):
    engine = engine_on(cpu_backend(real_folder, kv_cache_memory_bytes=13 * kernels.KvCache.page_bytes([(3, 64)] * 30)))
    assert answer(engine, probe, [request(1, [7] * 15, 100)]) == alone
    assert engine.stats().preemptions > 0  # of the probe, which came last
