"""Pooling requests in the engine, on back ends whose hidden states tell what was computed."""

from dataclasses import replace

import numpy as np
import pytest

from headrace.backends.interface import BackendInfo
from headrace.config import EngineConfig
from headrace.engine.engine import Engine
from headrace.engine.messages import Abort, Pool
from headrace.models.blocks import Dense, Pooler
from headrace.pooling import Pooling
from headrace.tenants import CacheScope
from tests.support.backends.ledger import LedgerBackend, request, run_to_end, tokens_of

METHODS = ("cls", "max", "mean", "mean_sqrt_len", "weighted_mean", "last")


def state(seen):
    return np.random.default_rng(abs(hash(tuple(seen)))).standard_normal(3, dtype=np.float32)


def causal_states(tokens):
    return np.array([state(tokens[: position + 1]) for position in range(len(tokens))])


def encoder_states(tokens):
    return np.array([state([*tokens, position]) for position in range(len(tokens))])


def pooled(rows, method, skipped=0):
    weights = np.arange(1, len(rows) + 1)[skipped:]
    counted = rows[skipped:]
    return {
        "cls": counted[0],
        "max": counted.max(axis=0),
        "mean": counted.mean(axis=0),
        "mean_sqrt_len": counted.sum(axis=0) / len(counted) ** 0.5,
        "weighted_mean": np.average(counted, axis=0, weights=weights),
        "last": rows[-1],
    }[method]


class CausalBackend(LedgerBackend):
    """A hidden state depends on the prefix that the pages hold."""

    def hidden_states(self):
        chunks = self.steps[-1]
        assert sorted(chunks, key=lambda chunk: chunk.hidden_rows > 0) == chunks
        rows = []
        for chunk in chunks:
            end = chunk.start + len(chunk.tokens)
            for position in range(end - chunk.hidden_rows, end):
                page, slot = divmod(position, self.info.page_size)
                rows.append(state(self.pages[chunk.pages[page]][slot]))
        return np.array(rows)


class EncoderBackend:
    def __init__(self, pooler=None):
        self.info = BackendInfo("encoder", 64, 16, 0, 32, 0.0, 0.0, is_causal=False, generates=False, pooler=pooler)
        self.steps = []

    def step(self, copies, chunks):
        assert not copies and sum(len(chunk.tokens) for chunk in chunks) <= self.info.max_step_tokens
        for chunk in chunks:
            assert (chunk.start, chunk.pages, chunk.draws, chunk.hidden_rows) == (0, [], [], len(chunk.tokens))
            if 999 in chunk.tokens:
                raise IndexError("no such token")
        self.steps.append(chunks)
        return []

    def hidden_states(self):
        return np.concatenate([encoder_states(chunk.tokens) for chunk in self.steps[-1]])


def engine_on(backend, **settings):
    return Engine(EngineConfig(model="test", **settings), backend)


def vectors_of(updates, count):
    (update,) = updates
    return np.frombuffer(update.vectors, np.float32).reshape(count, -1)


def computed(backend):
    return sum(len(chunk.tokens) for chunks in backend.steps for chunk in chunks)


def test_an_encoders_inputs_are_whole_packed_across_requests_and_never_cached():
    backend = EncoderBackend()
    engine = engine_on(backend)
    inputs = [[7] * length for length in (5, 32, 1, 9, 9, 20)]
    specs = [Pool(number, [tokens], ("mean",)) for number, tokens in enumerate(inputs)]
    finished = run_to_end(engine, *specs, Pool(9, inputs, ("mean",)))
    expected = [pooled(encoder_states(tokens), "mean") for tokens in inputs]
    together = vectors_of(finished[9, 0], len(inputs))
    np.testing.assert_allclose(together, expected, atol=1e-6)
    assert all((vectors_of(finished[number, 0], 1) == together[number]).all() for number in range(len(inputs)))
    assert computed(backend) == 2 * sum(map(len, inputs))
    assert max(map(len, backend.steps)) >= 3
    assert engine.max_model_len == 32
    assert not engine.admission.backlog.holdings and engine.stats().used_pages == 0


@pytest.mark.parametrize("skipped", [0, 6])
def test_every_method_is_right_and_the_same_in_chunks_after_preemption_and_beside_streams(skipped):
    inputs = [[number % 2] * 9 + list(range(number * 3)) for number in range(6)]
    spec = Pool(0, inputs, METHODS, skipped=skipped, priority=1)
    alone = vectors_of(run_to_end(engine_on(CausalBackend(max_step_tokens=200)), spec)[0, 0], 6)
    expected = [[pooled(causal_states(tokens), method, skipped) for method in METHODS] for tokens in inputs]
    np.testing.assert_allclose(alone.reshape(6, len(METHODS), 3), expected, atol=1e-5)

    engine = engine_on(CausalBackend(page_count=12, max_step_tokens=5), max_num_seqs=2)
    engine.add(spec)
    engine.step()
    streams = [request(number, [number] * 6, max_tokens=14) for number in (1, 2)]
    finished = run_to_end(engine, *streams)
    assert engine.stats().preemptions
    assert (vectors_of(finished[0, 0], 6) == alone).all()
    assert tokens_of(finished[1, 0]) == tokens_of(run_to_end(engine_on(CausalBackend()), streams[0])[1, 0])


def test_last_token_pooling_computes_a_shared_prefix_once():
    backend = CausalBackend()
    inputs = [[1] * 50 + [number + 2] * 3 for number in range(5)]
    (update,) = run_to_end(engine_on(backend), Pool(0, inputs, ("last",)))[0, 0]
    assert (vectors_of([update], 5) == [state(tokens) for tokens in inputs]).all()
    assert computed(backend) == 50 + 5 * 3
    assert update.cached_tokens == 4 * 50


def test_a_poolers_layers_and_trained_length_apply():
    weight = np.arange(6, dtype=np.float32).reshape(2, 3) / 10
    bias = np.ones(2, np.float32)
    engine = engine_on(EncoderBackend(Pooler(Pooling(methods=("cls",), max_length=8), (Dense(weight, bias, "tanh"),))))
    vectors = vectors_of(run_to_end(engine, Pool(0, [[1, 2]], ("cls",)))[0, 0], 1)
    np.testing.assert_allclose(vectors[0], np.tanh(weight @ encoder_states([1, 2])[0] + bias), atol=1e-6)
    assert engine.max_model_len == 8


@pytest.mark.parametrize("tenant", ["", "other"])
def test_a_short_request_passes_a_batch_and_the_batch_is_not_starved(tenant):
    backend = EncoderBackend()
    backend.info = replace(backend.info, min_step_work=1000.0)
    engine = engine_on(backend)
    engine.add(Pool(0, [[1] * 8] * 200, ("cls",)))
    answered = []
    for number in range(1, 40):
        engine.add(Pool(number, [[2] * 8] * 2, ("cls",), scope=CacheScope(tenant)))
        answered += [update.request for update in engine.step()]
        assert number - 2 in answered or number <= 2
    for number in range(40, 80):  # now they alone would fill every step
        engine.add(Pool(number, [[2] * 8] * 4, ("cls",), scope=CacheScope(tenant)))
        engine.step()
    assert sum(chunk.tokens[0] == 1 for chunks in backend.steps[-40:] for chunk in chunks) >= 36


def test_all_of_a_requests_inputs_count_in_the_queue_until_they_are_computed():
    engine = engine_on(EncoderBackend(), max_num_queued_tokens=100)
    engine.add(Pool(0, [[1] * 10] * 12, ("cls",), refusable=True))
    engine.step()
    (refusal,) = engine.add(Pool(1, [[1] * 10] * 2, ("cls",), refusable=True))
    assert (refusal.request, refusal.setting) == (1, "max_num_queued_tokens")
    engine.step()
    assert not engine.add(Pool(2, [[1] * 10] * 2, ("cls",), refusable=True))
    engine.abort(Abort(0))
    assert list(run_to_end(engine)) == [(2, 0)]
    assert engine.stats().waiting == 0


def test_an_input_that_the_back_end_rejects_fails_only_its_own_request():
    finished = run_to_end(engine_on(EncoderBackend()), Pool(0, [[1], [2]], ("cls",)), Pool(1, [[999]], ("cls",)))
    assert (vectors_of(finished[0, 0], 2) == [encoder_states([1])[0], encoder_states([2])[0]]).all()
    assert finished[1, 0][0].finish_reason == "error"


def test_an_encoder_has_a_speed_for_max_ttft_and_takes_no_pins():
    backend = EncoderBackend()
    engine_on(backend, max_ttft=1.0)
    assert computed(backend) == 16
    assert not Engine(EngineConfig(model="test"), backend, [[1, 2]]).cache.pins
    assert computed(backend) == 16


def test_with_states_the_inputs_of_a_request_compute_what_they_share_once():
    backend = CausalBackend(state_count=20)
    query = list(range(10, 50))
    inputs = [query + [number] * 10 for number in range(5)]
    finished = run_to_end(engine_on(backend), Pool(0, inputs, ("last",)))
    assert (vectors_of(finished[0, 0], 5) == [state(tokens) for tokens in inputs]).all()
    assert computed(backend) == len(query) + 5 * 10
