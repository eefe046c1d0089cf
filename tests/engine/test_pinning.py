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
