import asyncio
from functools import partial
from types import SimpleNamespace

import pytest

from headrace.delivery import holdback
from headrace.delivery.holdback import BUSY, PERSISTENCE_SECONDS, WINDOW_SECONDS, Holdback


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(holdback, "time", clock)
    return clock


async def test_a_light_load_is_delivered_at_once(clock):
    gate, woken = Holdback(), []
    wake = partial(woken.append, 1)
    for count in range(1, 200):
        clock.now += 2 * WINDOW_SECONDS / BUSY
        gate.deliver(wake)
        assert len(woken) == count


async def test_many_streams_are_not_held_if_steps_are_too_slow_for_any_tokens_to_merge(clock):
    gate, woken = Holdback(), []
    wakes = [partial(woken.append, stream) for stream in range(10 * BUSY)]
    for step in range(1, 5):
        clock.now += 1.1 * WINDOW_SECONDS
        for wake in wakes:
            gate.deliver(wake)
        assert len(woken) == step * len(wakes)


async def test_a_busy_stream_is_woken_once_a_window_even_if_nothing_more_comes(clock):
    gate, woken, bell = Holdback(), [], asyncio.Event()

    def wake():
        woken.append(clock.now)
        bell.set()

    for expected in (BUSY + 2, 1, 1):
        woken.clear()
        for _ in range(100):
            gate.deliver(wake)
        bell.clear()
        await bell.wait()
        assert len(woken) == expected
        clock.now += 1.1 * WINDOW_SECONDS

    clock.now += PERSISTENCE_SECONDS  # the load has passed
    gate.deliver(wake)
    assert woken[-1] == clock.now


async def test_a_few_slow_steps_do_not_end_the_holding(clock):
    gate, woken = Holdback(), []
    wakes = [partial(woken.append, stream) for stream in range(2 * BUSY)]
    for pause in (0, 0.5, 1.1, 1.1, 1.1):
        clock.now += pause * WINDOW_SECONDS
        for wake in wakes:
            gate.deliver(wake)
    woken.clear()
    clock.now += 0.5 * WINDOW_SECONDS
    for wake in wakes:
        gate.deliver(wake)
    assert not woken
    await asyncio.sleep(2 * WINDOW_SECONDS)
    assert sorted(woken) == list(range(2 * BUSY))
