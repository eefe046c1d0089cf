"""Who gets the engine's places for adapters."""

import asyncio
import random
from pathlib import Path

import pytest

from headrace.checkpoints.adapters.files import AdapterFiles
from headrace.delivery.adapter_places import AdapterPlaces, Wait
from headrace.engine.messages import AdapterLoaded
from headrace.errors import CheckpointError, EngineDeadError


def named(name):
    return AdapterFiles(Path("/nowhere", name), (), name)


class Engine:
    """Answers a moment later. An adapter that is called "bad" spoils its place."""

    def __init__(self, count):
        self.places = AdapterPlaces(count, self._receive)
        self.holds = {}
        self.loaded = []

    def _receive(self, message):
        name = Path(message.path).name
        self.holds[message.place] = name
        self.loaded.append(name)
        answer = AdapterLoaded(message.place, "it is bad" if name == "bad" else None)
        asyncio.get_running_loop().call_soon(self.places.on_loaded, answer)

    async def use(self, name, turns, tenant="", priority=0):
        ends = asyncio.Queue()
        wait = Wait(named(name), ends.put_nowait, tenant, priority)
        self.places.ask(wait)
        try:
            place = await ends.get()
            if isinstance(place, Exception):
                raise place
            for _ in range(turns):
                assert self.holds[place] == name
                await asyncio.sleep(0)
        finally:
            self.places.give_back(wait)


@pytest.mark.parametrize("count", [1, 2, 3])
async def test_no_request_loses_its_adapter_and_all_end(count):
    engine = Engine(count)
    chance = random.Random(count)
    tasks = {}
    for _ in range(1500):
        name = chance.choice(["a", "a", "a", "b", "c", "d", "bad"])
        tasks[
            asyncio.create_task(engine.use(name, chance.randrange(1, 12), chance.choice("st"), chance.randrange(3)))
        ] = name
        if chance.random() < 0.3:
            chance.choice(list(tasks)[-8:]).cancel()
        for _ in range(chance.randrange(3)):
            await asyncio.sleep(0)
    _, pending = await asyncio.wait(tasks, timeout=20)
    assert not pending and not engine.places.waiting
    for task, name in tasks.items():
        assert task.cancelled() or isinstance(task.exception(), CheckpointError if name == "bad" else type(None))

    await asyncio.gather(*(engine.use(name, 3) for name in "xyz"[:count]))  # no place has been lost
    assert sorted(engine.holds.values()) == list("xyz"[:count])


async def test_those_who_wait_for_one_adapter_share_its_load():
    engine = Engine(1)
    await asyncio.gather(*(engine.use(name, 5) for name in "ab" * 20))
    assert engine.loaded == ["a", "b"]


async def test_priority_orders_a_tenants_own_waits_and_takes_no_turn_of_another():
    engine = Engine(1)
    waits = [("a", "s", 0), ("b", "s", 0), ("c", "s", -1), ("d", "s", -2), ("x", "t", 5), ("y", "t", 5)]
    await asyncio.gather(*(engine.use(name, 3, tenant, priority) for name, tenant, priority in waits))
    assert engine.loaded == list("axdycb")


async def test_an_adapter_that_is_always_busy_gives_way():
    engine = Engine(1)
    await engine.use("a", 1)
    rare = None
    busy = []
    for turn in range(50):
        busy.append(asyncio.create_task(engine.use("a", 5)))
        if turn == 10:
            rare = asyncio.create_task(engine.use("b", 1))
        await asyncio.sleep(0)
    assert rare.done()
    await asyncio.gather(rare, *busy)


@pytest.mark.parametrize("leaves_first", [True, False])
async def test_a_place_is_not_drained_for_one_who_has_left(leaves_first):
    engine = Engine(1)
    engine.places.ask(Wait(named("a"), id))  # a request that runs on and on
    await asyncio.sleep(0)
    other = asyncio.create_task(engine.use("b", 1))
    await asyncio.sleep(0)
    if leaves_first:
        other.cancel()
    again = asyncio.create_task(engine.use("a", 1))
    await asyncio.sleep(0)
    other.cancel()
    for _ in range(10):
        await asyncio.sleep(0)
    assert again.done() and engine.loaded == ["a"]
    await again


async def test_those_who_wait_hear_of_the_engines_death():
    places = AdapterPlaces(1, lambda message: None)
    waiting = asyncio.create_task(places.try_out(named("a")))
    await asyncio.sleep(0)
    places.on_death(EngineDeadError("it ended"))
    with pytest.raises(EngineDeadError):
        await waiting
