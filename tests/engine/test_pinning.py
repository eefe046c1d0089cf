import pytest

from headrace.errors import ConfigError
from tests.support.backends.ledger import ledger_engine, request, run_to_end

PINNED = [7] * 10


def test_a_pinned_prefix_outlasts_any_traffic():
    engine, _ = ledger_engine(page_count=10, pinned=[PINNED])
    run_to_end(engine, *(request(number, [number] * 20) for number in range(10, 20)))
    assert run_to_end(engine, request(0, [*PINNED, 1]))[0, 0][0].cached_tokens == len(PINNED)


def test_pinned_pages_do_not_count_as_room_for_a_sequence():
    assert ledger_engine(page_count=10, pinned=[PINNED, PINNED[:6]])[0].max_model_len == 28
    with pytest.raises(ConfigError, match="holds only 28"):
        ledger_engine(page_count=10, pinned=[PINNED], max_model_len=29)


@pytest.mark.parametrize("length", [20, 40, 400])
def test_a_prompt_too_long_to_pin_and_use_is_refused(length):
    with pytest.raises(ConfigError, match=f"pinned prompt of {length} tokens"):
        ledger_engine(page_count=10, pinned=[[7] * length])


def cached(engine, prompt, **fields):
    return run_to_end(engine, request(0, prompt, 1, **fields))[0, 0][0].cached_tokens


@pytest.mark.parametrize("length", [1, 8, 10])
@pytest.mark.parametrize("scope", [{}, {"tenant": "a"}, {"tenant": "b", "cache_salt": "x"}])
def test_a_pin_serves_every_tenant_and_salt_but_only_when_it_matches_whole(scope, length):
    pinned = list(range(20, 20 + length))
    for guessed in range(length + 1):
        engine, _ = ledger_engine(pinned=[pinned])
        assert cached(engine, [*pinned[:guessed], 1, 1], **scope) == (length if guessed == length else 0)


def test_what_follows_a_pin_is_cached_for_its_own_tenant_alone():
    engine, _ = ledger_engine(pinned=[PINNED])
    prompt = [*PINNED, *range(20, 30)]
    assert [cached(engine, prompt, tenant=tenant) for tenant in "abab"] == [10, 10, 19, 19]


def test_pins_can_be_replaced_while_a_request_uses_one():
    engine, _ = ledger_engine(page_count=20, pinned=[PINNED], max_model_len=40)
    engine.add(request(1, [*PINNED, 1], 20))
    engine.step()
    engine.pin([[8] * 10])
    assert len(run_to_end(engine)[1, 0]) == 19
    assert [cached(engine, [token] * 11, tenant="new") for token in (7, 8)] == [0, 10]
    assert engine.cache.capacity == engine.cache.available == 17


def test_a_later_pin_never_takes_the_room_of_the_longest_sequence(caplog):
    engine, _ = ledger_engine(page_count=10, pinned=[PINNED])
    engine.pin([[8] * 14])
    run_to_end(engine)
    assert "no longer pinned" in caplog.text
    assert run_to_end(engine, request(0, [5] * 27, 1))[0, 0][0].finish_reason == "length"
