import pytest

from headrace.engine.messages import Abort
from tests.support.backends.ledger import ledger_engine, request, run_to_end, tokens_of

PREFIX = list(range(10, 760))


def cached(engine, prompt, **fields):
    return run_to_end(engine, request(0, prompt, 1, **fields))[0, 0][0].cached_tokens


def test_fifty_requests_that_arrive_together_compute_their_prefix_once():
    engine, _ = ledger_engine(page_size=16, max_step_tokens=256)
    finished = run_to_end(engine, *(request(i, PREFIX + [1000 + i] * 27, 6) for i in range(50)))
    assert engine.stats().computed_tokens == 750 + 50 * (27 + 5)
    assert sorted(updates[0].cached_tokens for updates in finished.values()) == [0] + [750] * 49


@pytest.mark.parametrize("shared", range(12))
def test_the_cache_matches_to_the_token(shared):
    engine, _ = ledger_engine()
    cached(engine, PREFIX[:11])
    assert cached(engine, [*PREFIX[:shared], 5, 5]) == shared


def test_a_repeated_prompt_computes_only_its_last_token_and_takes_no_more_pages():
    engine, _ = ledger_engine(page_count=6)
    cached(engine, [7] * 4)
    assert [cached(engine, PREFIX[:10]) for _ in range(5)] == [0, 9, 9, 9, 9]
    assert cached(engine, [7] * 5) == 4


def test_a_conversation_computes_only_its_new_turn():
    engine, _ = ledger_engine()
    history = PREFIX[:13]
    for turn in range(4):
        updates = run_to_end(engine, request(turn, history, 9))[turn, 0]
        assert updates[0].cached_tokens == (
            len(history) - 6 if turn else 0
        )  # the last answer's last token was never run
        history = history + tokens_of(updates) + PREFIX[:5]


def test_salts_keep_tenants_apart():
    engine, _ = ledger_engine()
    assert [cached(engine, PREFIX[:20], cache_salt=salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, 19]


def test_nothing_is_reused_when_caching_is_off():
    engine, _ = ledger_engine(enable_prefix_caching=False)
    run_to_end(engine, request(0, PREFIX[:20], 1), request(1, PREFIX[:20], 1))
    assert cached(engine, PREFIX[:20]) == 0
    assert engine.stats().computed_tokens == 60


def test_choices_share_their_prompt_but_do_not_count_it_as_cached():
    engine, _ = ledger_engine()
    finished = run_to_end(engine, request(0, PREFIX[:50], 20, n=4, temperature=1))
    assert [updates[0].cached_tokens for updates in finished.values()] == [0] * 4
    assert len({tuple(tokens_of(updates)) for updates in finished.values()}) == 4
    assert engine.stats().computed_tokens == 49 + 4 * 20


def test_the_least_recently_used_prefix_is_evicted_first():
    engine, _ = ledger_engine(page_count=7)
    first, second, third = ([token] * 9 for token in (5, 6, 7))
    for prompt in (first, second, first, third):
        cached(engine, prompt)
    assert cached(engine, first) == 8
    assert cached(engine, second) < 8


def test_a_follower_takes_over_when_the_owner_is_aborted():
    engine, _ = ledger_engine(max_step_tokens=30)
    engine.add(request(0, PREFIX[:100], 1))
    engine.add(request(1, PREFIX[:101], 1))
    engine.step()
    assert (engine.stats().running, engine.stats().waiting) == (1, 1)
    engine.abort(Abort(0))
    assert run_to_end(engine)[1, 0][0].cached_tokens == 30
    assert engine.stats().computed_tokens == 101


def test_nothing_is_left_of_finished_requests():
    engine, backend = ledger_engine(page_count=16)
    for number in range(0, 20_000, 4):
        for each in range(number, number + 4):
            engine.add(request(each, [each] * 6, 1, cache_salt=str(each)))
        engine.abort(Abort(number))
        run_to_end(engine)
        backend.steps.clear()
    engine.cache.check_invariants([])  # which bounds the tree, and the tenants, by the pages
    assert engine.idle and not engine.scheduler.waiting and not engine.scheduler.running
