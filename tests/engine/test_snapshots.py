"""With recurrent states or windows too, a shared prefix is computed once."""

import random
from unittest.mock import Mock

import pytest

from headrace.backends.memory import Demand, Pools
from headrace.engine import prefix_cache
from headrace.errors import ConfigError
from tests.support.backends.ledger import request, run_to_end, stepping_engine, tokens_of

SYSTEM = random.Random(0).choices(range(10, 90), k=150)
STATES = {"state_count": 40}
WINDOW = {"window": 24, "window_page_count": 400}
KINDS = pytest.mark.parametrize("kind", [STATES, WINDOW, STATES | WINDOW], ids=["states", "window", "both"])


def engine_of(kind, pinned=(), **settings):
    engine, _ = stepping_engine({"page_count": 2000, "page_size": 8, "max_step_tokens": 64} | kind, pinned, **settings)
    return engine


def question(number, system=SYSTEM, landmarks=(), **settings):
    spec = request(number, [*system, *[100 + number] * 40], max_tokens=3, **settings)
    spec.landmarks = list(landmarks)
    return spec


def cached_tokens(engine, *specs):
    finished = run_to_end(engine, *specs)
    engine.cache.check_invariants([])
    return [finished[spec.request, 0][0].cached_tokens for spec in specs]


@KINDS
def test_requests_that_arrive_together_compute_their_prefix_once(kind):
    engine = engine_of(kind)
    assert cached_tokens(engine, *map(question, range(50))) == [0] + [len(SYSTEM)] * 49
    assert engine.stats().computed_tokens == len(SYSTEM) + 50 * (40 + 2)


@KINDS
def test_a_request_that_arrives_while_the_prefix_is_computed_shares_it(kind):
    engine = engine_of(kind)
    engine.add(question(0))
    engine.step()
    assert cached_tokens(engine, question(1)) == [len(SYSTEM)]


@KINDS
def test_requests_that_come_one_by_one_go_on_from_a_landmark(kind):
    engine = engine_of(kind)
    counts = [cached_tokens(engine, question(number, landmarks=[len(SYSTEM)]))[0] for number in range(50)]
    assert counts == [0] + [len(SYSTEM)] * 49


@KINDS
def test_without_a_landmark_one_request_computes_the_prefix_again_for_all(kind):
    engine = engine_of(kind)
    cached_tokens(engine, question(0))
    assert sorted(cached_tokens(engine, *map(question, range(1, 20)))) == [0] + [len(SYSTEM)] * 18
    assert engine.stats().recomputed_tokens == len(SYSTEM)


@KINDS
def test_a_conversation_computes_only_what_is_new_or_was_rewritten(kind):
    engine = engine_of(kind)
    first = request(0, SYSTEM, max_tokens=60)
    first.landmarks = [len(SYSTEM) - 2]
    answer = tokens_of(run_to_end(engine, first)[0, 0])
    assert cached_tokens(engine, request(1, [*SYSTEM, *answer, 7, 7])) == [len(SYSTEM) + len(answer) - 1]
    assert cached_tokens(engine, request(2, [*SYSTEM[:-2], 8, *answer])) == [len(SYSTEM) - 2]


@KINDS
def test_choices_and_a_repeated_request_compute_only_the_last_token(kind):
    engine = engine_of(kind)
    run_to_end(engine, request(0, SYSTEM, max_tokens=1, n=5, temperature=1))
    assert engine.stats().computed_tokens == len(SYSTEM) + 4
    assert cached_tokens(engine, request(1, SYSTEM)) == [len(SYSTEM) - 1]


@KINDS
def test_a_preempted_sequence_goes_on_where_it_was(kind):
    engine = engine_of(kind, max_num_seqs=1)
    engine.add(request(0, SYSTEM, max_tokens=20, priority=1))
    for _ in range(10):
        engine.step()
    run_to_end(engine, request(1, [5, 6], max_tokens=1))
    assert engine.stats().preemptions == 1
    assert engine.stats().computed_tokens == len(SYSTEM) + 19 + 2


@KINDS
def test_salts_share_a_pin_and_nothing_else(kind):
    engine = engine_of(kind, pinned=[SYSTEM[:101]])
    landmarks = [len(SYSTEM)]
    assert cached_tokens(engine, question(0, landmarks=landmarks, cache_salt="a")) == [101]
    assert cached_tokens(engine, question(1, landmarks=landmarks, cache_salt="b")) == [101]
    assert cached_tokens(engine, question(2, landmarks=landmarks, cache_salt="a")) == [len(SYSTEM)]


def test_few_slots_bound_the_running_sequences_and_keep_the_snapshot_that_they_share():
    engine = engine_of({"state_count": 6})
    for number in range(30):
        engine.add(question(number))
    most = 0
    while not engine.idle:
        engine.step()
        most = max(most, engine.stats().running)
    assert 1 < most <= 5
    assert engine.stats().computed_tokens == len(SYSTEM) + 30 * (40 + 2)


def test_the_least_recently_used_snapshot_goes_first():
    engine = engine_of({"state_count": 4})
    texts = [[token] * 5 for token in range(20, 25)]
    for number, text in enumerate(texts[:3]):
        run_to_end(engine, request(number, text, max_tokens=1))
    assert cached_tokens(engine, request(3, [*texts[0], 9], max_tokens=1)) == [5]
    run_to_end(engine, request(4, texts[3], max_tokens=1))
    assert engine.stats().lost_snapshots == 1
    assert cached_tokens(engine, request(5, [*texts[0], 8], max_tokens=1)) == [5]
    assert cached_tokens(engine, request(6, [*texts[1], 8], max_tokens=1)) == [0]


@pytest.mark.parametrize("kind", [{"state_count": 6}, {"window": 24, "window_page_count": 40}])
def test_the_cache_counts_as_full_when_states_or_window_pages_keep_requests_waiting(kind):
    engine = engine_of(kind)
    for number in range(30):
        engine.add(request(number, [100 + number] * 20, max_tokens=50))
    for _ in range(10):
        engine.step()
    stats = engine.stats()
    assert stats.waiting and 0.7 < stats.used_pages / stats.total_pages <= 1
    run_to_end(engine)
    assert engine.stats().used_pages == 0


@KINDS
@pytest.mark.parametrize("is_rewritten", [False, True])
def test_those_that_wait_for_a_long_prefix_do_not_walk_it_at_every_step(kind, is_rewritten, monkeypatch):
    system = random.Random(1).choices(range(10, 90), k=1600)
    engine = engine_of(kind | {"max_step_tokens": 16})
    if is_rewritten:
        cached_tokens(engine, question(0, system))
    looks = Mock(wraps=prefix_cache.closest)
    monkeypatch.setattr(prefix_cache, "closest", looks)
    counts = cached_tokens(engine, *(question(number, system) for number in range(1, 5)))
    assert sorted(counts) == [0] + [len(system)] * 3
    assert looks.call_count < 20 * len(system) // 8


def test_a_long_sequence_uses_no_more_window_pages_than_a_window_and_a_step_need():
    engine, backend = stepping_engine({"page_count": 200, "page_size": 8, "max_step_tokens": 16} | WINDOW)
    run_to_end(engine, request(0, [5] * 600, max_tokens=168))
    written = [page for page in backend.window_pages if any(page)]
    assert len(written) <= 2 * (24 // 8 + 2)  # the window at the prompt's end is kept too


def test_pins_that_leave_no_room_for_a_window_are_refused():
    with pytest.raises(ConfigError, match="no room for the window"):
        engine_of({"window": 24, "window_page_count": 12}, pinned=[SYSTEM])


def test_a_quarter_of_the_memory_holds_32_windows_in_five_layers_of_six():
    layer_page = 1000
    demand = Demand(Pools(layer_page, 5 * layer_page), page_size=16, window=512, step_tokens=256, sequences=256)
    length = 32 * 512
    budget = 6 * layer_page * (length // 16) // 4
    pools = demand.split(budget, length)
    assert pools.pages >= length // 16
    assert pools.window_pages >= demand.of_sequence(length).window_pages
    assert pools.total(demand.sizes) <= budget


@pytest.mark.parametrize("sizes", [Pools(7), Pools(7, 30), Pools(0, 30), Pools(7, 0, 900), Pools(7, 30, 900)])
@pytest.mark.parametrize("budget", [5000, 20_000, 10**7])
def test_the_pools_stay_within_their_budget_and_hold_their_longest_sequence(sizes, budget):
    demand = Demand(sizes, 16, 100 if sizes.window_pages else None, 64, 8)
    pools = demand.split(budget, 4096)
    needed = demand.of_sequence(min(4096, 16 * pools.pages))
    assert pools.pages and pools.total(sizes) <= budget
    assert all(has >= needs for has, needs in zip(pools, needed, strict=True))
