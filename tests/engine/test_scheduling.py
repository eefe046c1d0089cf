from dataclasses import replace
from itertools import count

import pytest

from headrace.backends.interface import BackendInfo
from headrace.config import EngineConfig
from headrace.engine.engine import Engine
from headrace.engine.pacer import Pacer
from headrace.errors import ConfigError
from tests.support.backends.ledger import LedgerBackend, ledger_engine, next_token, request, run_to_end, tokens_of

LONG = list(range(10, 522))  # 16 steps' worth


def test_a_stream_gets_a_token_every_step_while_a_long_prompt_is_computed():
    engine, _ = ledger_engine()
    engine.add(request(0, [5], 100))
    engine.step()
    engine.add(request(1, LONG, 1))
    steps = [[update.request for update in engine.step()] for _ in range(17)]
    assert steps == [[0]] * 16 + [[0, 1]]


@pytest.mark.parametrize("steps_before", [0, 1, 13])
def test_a_short_request_does_not_wait_for_a_long_prompt(steps_before):
    engine, _ = ledger_engine()
    engine.add(request(0, LONG, 1))
    for _ in range(steps_before):
        engine.step()
    engine.add(request(1, [5, 6], 1))
    assert [update.request for update in engine.step()] == [1]


@pytest.mark.parametrize("priority", [0, 100])
@pytest.mark.parametrize("max_num_seqs", [1, 8])
def test_a_flood_of_short_requests_cannot_starve_a_long_one(priority, max_num_seqs):
    engine, _ = ledger_engine(max_num_seqs=max_num_seqs)
    engine.add(request(0, LONG, 1, priority=priority))
    finished = []
    for step in range(80):
        for number in (2 * step + 1, 2 * step + 2):
            engine.add(request(number, [1000 + number] * 32, 1))
        finished += [update.request for update in engine.step()]
    assert 0 in finished[1:]


def test_lower_priority_values_run_first():
    engine, _ = ledger_engine(max_num_seqs=1)
    finished = run_to_end(engine, *(request(i, [i + 5], 3, priority=priority) for i, priority in enumerate([2, 0, 1])))
    assert [number for number, _ in finished] == [1, 2, 0]


def test_preempted_requests_finish_with_the_same_tokens():
    requests = [request(i, [i + 5] * 6, 30, temperature=1, seed=i) for i in range(6)]
    roomy, cramped = ledger_engine()[0], ledger_engine(page_count=12)[0]
    expected, actual = (
        {key: tokens_of(updates) for key, updates in run_to_end(engine, *requests).items()}
        for engine in (roomy, cramped)
    )
    assert actual == expected
    assert roomy.stats().preemptions == 0 < cramped.stats().preemptions


def test_a_stop_id_ends_the_choice_and_is_banned_until_min_tokens():
    engine, backend = ledger_engine()
    first = next_token([5])
    (update,) = run_to_end(engine, request(0, [5], 9, stop_ids=[first]))[0, 0]
    assert (update.tokens, update.finish_reason) == ([first], "stop")

    backend.steps.clear()
    run_to_end(engine, request(1, [5], 4, stop_ids=[9], min_tokens=2))
    assert [list(chunk.draws[0].banned) for (chunk,) in backend.steps] == [[9], [9], [], []]


def test_unseeded_requests_differ_unless_the_engine_is_seeded():
    def answers(seed):
        finished = run_to_end(ledger_engine(seed=seed)[0], *(request(i, [5], 40, temperature=1) for i in range(2)))
        return [tokens_of(finished[i, 0]) for i in range(2)]

    assert answers(3) == answers(3) != answers(None)
    assert answers(3)[0] != answers(3)[1]


def test_the_context_is_cut_to_the_cache_unless_it_was_asked_for():
    assert ledger_engine(page_count=10)[0].max_model_len == 40
    with pytest.raises(ConfigError, match=r"41.*holds only 40"):
        ledger_engine(page_count=10, max_model_len=41)
    with pytest.raises(ConfigError, match="positions"):
        ledger_engine(max_model_len=1 << 21)


def test_the_prompt_budget_follows_measured_speed_and_the_streams_own_work():
    slow, fast = (Pacer(BackendInfo("", 1, 1, 1, 1, 0.001, 0)) for _ in range(2))
    slow.record(100, 10)
    fast.record(100, 0.01)
    assert slow.prompt_budget(1) == BackendInfo.min_step_work < fast.prompt_budget(1) < fast.prompt_budget(0)
    assert 100 <= slow.prompt_budget(100) < 200
    assert slow.token_work(8000) == 9


def test_a_step_is_filled_to_the_size_that_it_would_be_padded_to():
    backend = LedgerBackend(max_step_tokens=256)
    backend.info = replace(backend.info, min_step_work=128, padded_sizes=(128, 144, 160, 256))
    engine = Engine(EngineConfig(model="ledger"), backend, clock=count().__next__)  # so slow that the least work rules
    for number in range(20):
        engine.add(request(number, [number], 100))
    engine.step()
    for number in range(20, 30):
        engine.add(request(number, [number] * 32))
    engine.step()
    assert sum(len(chunk.tokens) for chunk in backend.steps[-1]) == 160
