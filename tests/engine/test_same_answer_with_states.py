"""With recurrent states and with windows too, the CPU back end gives a request the same bits under any load."""

import random

import numpy as np
import pytest

from headrace.backends.cpu.caches import demand_of
from headrace.backends.memory import Groups
from headrace.config import EngineConfig
from headrace.engine.drafts.drafter import Guess
from headrace.engine.engine import Engine
from headrace.models.load import load_model
from tests.support.backends.ledger import request, run_to_end
from tests.support.backends.native import cpu_backend
from tests.support.models.families import write_family
from tests.support.models.tiny_models import VOCAB_SIZE, reference_logits

WORDS = range(3, VOCAB_SIZE)
PROMPT = random.Random(0).choices(WORDS, k=140)
LENGTH = 256
PROBE = {"logprobs": 5, "temperature": 1.0, "seed": 3}


class Steady:
    """A back end by whose clock every step takes as long, so that a draft always pays."""

    def __init__(self, backend):
        self._backend = backend
        self.info = backend.info
        self.now = 0.0

    def step(self, copies, chunks):
        self.now += 0.01
        return self._backend.step(copies, chunks)


class Forgetful:
    """A drafter that knows the answer, but for every tenth token."""

    chances = (1.0,)

    def __init__(self, answer):
        self._tokens = PROMPT + [token for token, _ in answer]

    def guess(self, drafts):
        positions = {stream: len(stream.tokens) + len(draft) for stream, draft in drafts.items()}
        return {stream: Guess(self._tokens[at] if at % 10 else 0, 0) for stream, at in positions.items()}


@pytest.fixture(scope="module", params=["qwen3_5", "lfm2", "gemma4_e2b", "gpt_oss"])
def written(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, write_family(folder, request.param)


@pytest.fixture(scope="module")
def folder(written):
    return written[0]


@pytest.fixture(scope="module")
def alone(folder):
    return answer(engine_of(folder, speculation=False, enable_prefix_caching=False))


def engine_of(folder, **settings):
    settings = {"threads": 1, "max_model_len": LENGTH, "kv_cache_memory_bytes": 32 << 20} | settings
    backend = Steady(cpu_backend(folder, **settings))
    return Engine(EngineConfig(model="test", **settings), backend, clock=lambda: backend.now)


def answer(engine, others=()):
    updates = run_to_end(engine, *others, request(0, PROMPT, 60, **PROBE))[0, 0]
    assert engine.stats().rejected_steps == 0
    return [pair for update in updates for pair in zip(update.tokens, update.logprobs, strict=True)]


def test_an_answer_has_the_probabilities_that_transformers_gives(written):
    folder, reference = written
    tokens, logprobs = zip(*answer(engine_of(folder, quantization="none")), strict=True)
    logits = reference_logits(reference, [*PROMPT, *tokens[:-1]])[len(PROMPT) - 1 :]
    expected = logits[np.arange(len(tokens)), tokens] - np.logaddexp.reduce(logits, axis=1)
    np.testing.assert_allclose([each.logprob for each in logprobs], expected, atol=0.02)


def test_among_others_that_share_its_start(folder, alone):
    rng = random.Random(1)
    others = [
        request(i, PROMPT[: rng.randrange(140)] + [i] * rng.randint(1, 9), rng.randint(5, 30), temperature=1)
        for i in range(1, 21)
    ]
    assert answer(engine_of(folder, threads=2), others) == alone


def test_cached(folder, alone):
    engine = engine_of(folder)
    for number in (1, 2):
        run_to_end(engine, request(number, [*PROMPT[:101], number], 1))
    before = engine.stats().computed_tokens
    assert answer(engine) == alone
    assert engine.stats().computed_tokens - before == len(PROMPT) - 101 + 59


def test_drafted(folder, alone):
    engine = engine_of(folder)
    engine.speculate([Forgetful(alone)], None)
    assert answer(engine) == alone
    drafts = engine.stats().drafts
    assert 20 < drafts.accepted < drafts.verified


@pytest.mark.parametrize("settings", [{"max_num_batched_tokens": 7}, {"threads": 7}], ids=str)
def test_in_other_chunks_and_on_other_threads(folder, alone, settings):
    assert answer(engine_of(folder, **settings)) == alone


def test_preempted(folder, alone):
    demand = demand_of(Groups.of(load_model(folder, "auto"), LENGTH), EngineConfig(model="test"), 256)
    engine = engine_of(folder, kv_cache_memory_bytes=demand.bytes_of_sequence(208), max_model_len=208)
    assert answer(engine, [request(1, [7] * 15, 150, temperature=1, seed=1)]) == alone
    assert engine.stats().preemptions > 0
