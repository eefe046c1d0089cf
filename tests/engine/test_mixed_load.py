"""Requests that differ in length, choices and priority, at depths where a scan of the queue would show."""

import tracemalloc
from collections import Counter
from itertools import count

import pytest

from headrace.engine.messages import Abort
from tests.support.backends.blank import blank_engine, counting_calls
from tests.support.backends.ledger import LedgerGrammar, add_constrained, ledger_engine, request, run_to_end, tokens_of


def own(number, length):
    return [1000 + number] * length


def steps_to_first_token(engine, spec):
    engine.add(spec)
    for steps in range(1, 200):
        if any(update.request == spec.request for update in engine.step()):
            return steps
    pytest.fail("no first token")


@pytest.mark.parametrize("depth", [100, 400, 4000])
@pytest.mark.parametrize("is_cached", [False, True])
def test_a_short_or_cached_prompt_is_as_quick_at_any_depth(depth, is_cached):
    engine, _ = blank_engine()
    run_to_end(engine, request(0, own(0, 750), 1))
    for number in range(1, depth):
        engine.add(request(number, own(number, 750), 6))
    engine.step()
    assert steps_to_first_token(engine, request(0, own(0, 750 * is_cached) + [5] * 20)) == 1


def test_a_prompt_moves_up_once_its_prefix_has_been_computed():
    engine, _ = blank_engine()
    for number in range(400):
        engine.add(request(number, own(number, 750), 1))
    assert steps_to_first_token(engine, request(400, [*own(0, 750), 5], 1)) <= 8


def test_prompts_whose_cached_prefix_was_evicted_do_not_hold_up_a_short_one():
    engine, _ = blank_engine(page_count=4000)
    run_to_end(engine, *(request(number, own(number, 300), 1) for number in range(200)))
    engine.add(request(-1, own(-1, 63_000), 1, priority=-1))
    for number in range(200):
        engine.add(request(number, own(number, 301), 1))
    while not engine.step():
        pass
    assert steps_to_first_token(engine, request(200, [5] * 20)) <= 5


def test_prompts_keep_half_of_every_step_beside_streams_that_would_fill_it():
    engine, _ = blank_engine()
    for number in range(250):
        engine.add(request(number, [number], 1000))
    while engine.stats().waiting:
        engine.step()
    assert len(engine.step()) == 250
    engine.add(request(250, own(0, 750)))
    tokens = Counter(update.request for _ in range(6) for update in engine.step())
    assert tokens.pop(250) == 1
    assert len(tokens) == 250 and min(tokens.values()) >= 3


@pytest.mark.parametrize("newcomer", [{"priority": -10}, {"tenant": "b", "priority": 10}])
@pytest.mark.parametrize("settings", [{}, {"max_ttft": 100}])
def test_a_better_priority_or_another_tenant_starts_at_once_when_every_slot_is_held(settings, newcomer):
    engine, _ = blank_engine(**settings)
    for number in range(2):
        engine.add(request(number, own(number, 20), 1000, n=128))
    while engine.stats().waiting:
        engine.step()
    assert engine.stats().running == 256
    assert steps_to_first_token(engine, request(2, own(2, 20), **newcomer)) == 1
    assert engine.stats().preemptions == 1


@pytest.mark.parametrize("newcomer", [{"priority": -10}, {"tenant": "b"}])
def test_a_better_priority_or_another_tenant_starts_at_once_when_every_page_is_held(newcomer):
    engine, _ = blank_engine(page_count=100)
    for number in range(20):
        engine.add(request(number, own(number, 150), 1000))
    for _ in range(10):
        engine.step()
    assert steps_to_first_token(engine, request(20, own(20, 200), **newcomer)) == 1


def test_requests_that_give_up_their_slots_go_on_with_the_same_tokens():
    bulk = [request(number, [number + 5] * 6, 30, temperature=1, seed=number) for number in range(4)]
    expected = run_to_end(ledger_engine()[0], *bulk)
    engine, _ = ledger_engine(max_num_seqs=4)
    for spec in bulk:
        engine.add(spec)
    first = engine.step()
    finished = run_to_end(engine, request(4, [9], 5, priority=-1), request(5, [9], 5, tenant="b"))
    assert engine.stats().preemptions == 2
    for update in first:
        assert update.tokens + tokens_of(finished[update.request, 0]) == tokens_of(expected[update.request, 0])


def test_with_fcfs_neither_a_short_prompt_nor_a_priority_overtakes():
    engine, _ = blank_engine(scheduling_policy="fcfs")
    finished = run_to_end(engine, request(0, own(0, 2000), 1), request(1, [5], 1), request(2, [6], 1, priority=-1))
    assert [number for number, _ in finished] == [0, 1, 2]


def test_a_waiting_choice_costs_next_to_no_memory():
    def bytes_held(choices):
        engine, _ = blank_engine()
        specs = [request(number, own(number, 7000), n=choices) for number in range(20)]
        tracemalloc.start()
        try:
            for spec in specs:
                engine.add(spec)
            assert engine.stats().waiting == 20 * choices
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    assert bytes_held(128) - bytes_held(1) < 20 * 127 * 16


def queue_of(depth):
    engine, _ = blank_engine()
    for number in range(depth):
        engine.add(request(number, own(number, 100 + number % 300), 6, priority=number % 3, tenant="ab"[number % 2]))
    return engine


@pytest.mark.parametrize("order", [reversed, iter])
def test_cancelling_a_queue_is_linear(order):
    def calls_for_each(depth):
        engine = queue_of(depth)
        with counting_calls() as counter:
            for number in order(range(depth)):
                engine.abort(Abort(number))
        assert engine.idle
        return counter.calls / depth

    assert calls_for_each(6000) < 1.5 * calls_for_each(500)


def test_the_cost_of_a_step_does_not_grow_with_the_queue():
    def calls(depth):
        engine = queue_of(depth)
        with counting_calls() as counter:
            for _ in range(20):
                engine.step()
        return counter.calls

    assert calls(12_000) < 1.5 * calls(1000)


def test_cached_tokens_are_never_more_than_the_prompt_though_forced_tokens_are_cached_too():
    engine, _ = ledger_engine()
    counts = []
    for number in range(2):
        add_constrained(engine, request(number, [5] * 10, 12), LedgerGrammar(run=8, length=2))
        counts.append(run_to_end(engine)[number, 0][0].cached_tokens)
    assert counts == [0, 10]


def test_a_seeded_engine_gives_a_tenant_the_same_answers_whatever_another_sends():
    def answer(others):
        engine, _ = ledger_engine(seed=3)
        numbers = count(1)
        before = [request(next(numbers), [5], temperature=1, tenant="a") for _ in range(others)]
        return tokens_of(run_to_end(engine, *before, request(0, [5], 40, temperature=1, tenant="b"))[0, 0])

    assert answer(0) == answer(3)
