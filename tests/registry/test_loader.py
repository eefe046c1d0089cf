"""Who is loaded and who makes room, with engines that are only objects."""

import asyncio
import math
import random
import threading
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from headrace.checkpoints.stored import StoredModel
from headrace.config import EngineConfig
from headrace.errors import CheckpointError, ConfigError, OverloadedError, UnknownModelError
from headrace.metrics.recorder import Totals
from headrace.registry import Loader, Model, Registry, Slot, budget, description, loader, machine
from headrace.registry.budget import Budget, Claim
from headrace.registry.needs import Needs
from headrace.registry.reload import serve_instead
from headrace.tenants import Tenant, current_tenant

GIB = 1 << 30


class Engine:
    def __init__(self, config):
        self.config = config
        self.is_running = True
        self.metrics = SimpleNamespace(totals=Totals())

    async def check_health(self):
        pass

    def shutdown(self):
        self.is_running = False


class FakeSlot(Slot):
    def __init__(self, weights, size=1, on_demand=True, **settings):
        config = EngineConfig(model=weights, backend="none:none", engine_memory_bytes=size * GIB, **settings)
        super().__init__(config, on_demand=on_demand)
        self.loads = 0

    def locate(self):
        self.path = Path(self.config.model)
        return self.path

    def load(self, config=None, turns=None):
        if self.config.model == "damaged":
            raise CheckpointError("the weights are damaged")
        self.loads += 1
        self.llm = Engine(config)
        return self.llm

    def is_out_of_date(self):
        return False


@pytest.fixture(autouse=True)
def _no_patience(monkeypatch):
    monkeypatch.setattr(loader, "PATIENCE_SECONDS", 0)


def registry_of(gibibytes, on_demand=True, **sizes):
    models = [Model(FakeSlot(name, size, on_demand), [name]) for name, size in sizes.items()]
    return Registry(models, Loader(Budget(gibibytes * GIB)))


def loaded(registry):
    return "".join(model.names[0] for model in registry.models if model.is_loaded)


async def use(registry, names):
    for name in names:
        with await registry.lease(name):
            pass


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def test_named_models_load_at_the_start_as_far_as_they_fit():
    registry = registry_of(3, on_demand=False, a=2, b=2, c=1)
    await registry.start()
    assert loaded(registry) == "ac"


async def test_the_least_recently_used_idle_model_goes_first():
    registry = registry_of(3, a=1, b=1, c=1, d=1, e=2)
    await use(registry, "abcad")
    assert loaded(registry) == "acd"
    with await registry.lease("c"):
        await use(registry, "e")
    assert loaded(registry) == "ce"


async def test_one_that_cannot_fit_is_refused_and_costs_no_other_its_place():
    registry = registry_of(2, a=1, b=3)
    await use(registry, "a")
    with pytest.raises(ConfigError, match=r"b would take 3\.0 GiB of memory, but --memory-budget is 2\.0 GiB"):
        await use(registry, "b")
    assert loaded(registry) == "a"


async def test_a_model_that_is_never_idle_finishes_its_requests_and_then_gives_way():
    registry = registry_of(1, a=1, b=1)
    with await registry.lease("a") as model:
        for_b = asyncio.create_task(use(registry, "b"))
        await until(lambda: model.slot.closers)
        for_a = asyncio.create_task(use(registry, "a"))
        await until(lambda: model.slot.waiting)
        assert (model.llm.is_running, for_b.done()) == (True, False)
    await asyncio.gather(for_a, for_b)
    assert [slot.loads for slot in registry.slots] == [2, 1]


async def test_a_load_passes_one_that_waits_for_room_only_if_that_costs_it_nothing():
    registry = registry_of(6, a=4, b=5, c=1, d=1)
    with await registry.lease("a") as model:
        for_b = asyncio.create_task(use(registry, "b"))
        await until(lambda: model.slot.closers)
        with await asyncio.wait_for(registry.lease("c"), 30):
            for_d = asyncio.create_task(use(registry, "d"))  # it fits now, but then c would have to go for b too
            done, _ = await asyncio.wait([for_b, for_d], timeout=0.1)
            assert (done, loaded(registry)) == (set(), "ac")
    await asyncio.gather(for_b, for_d)
    assert [slot.loads for slot in registry.slots] == [1, 1, 1, 1]


async def test_no_load_waits_for_the_download_of_another():
    registry = registry_of(2, a=1, b=1)
    downloaded = threading.Event()
    slot = registry.find("a").slot
    locate = slot.locate
    slot.locate = lambda: downloaded.wait() and locate()
    for_a = asyncio.create_task(use(registry, "a"))
    await until(lambda: slot.loading)
    await asyncio.wait_for(use(registry, "b"), 30)
    assert loaded(registry) == "b"
    downloaded.set()
    await for_a


async def test_a_load_that_nobody_waits_for_any_more_unloads_nothing():
    registry = registry_of(1, a=1, b=1)
    with await registry.lease("a") as model:
        for_b = asyncio.create_task(use(registry, "b"))
        await until(lambda: model.slot.closers)
        for_b.cancel()
        await use(registry, "a")
    await until(lambda: not registry.find("b").slot.loading)
    assert [slot.loads for slot in registry.slots] == [1, 0]


async def test_a_failed_load_gives_its_room_back():
    registry = registry_of(1, damaged=1, a=1)
    with pytest.raises(CheckpointError):
        await use(registry, ["damaged"])
    await use(registry, "a")


async def test_a_model_that_has_just_failed_costs_no_other_its_place_again():
    registry = registry_of(1, damaged=1, a=1)
    for error in (CheckpointError, ConfigError):
        with pytest.raises(error, match="the weights are damaged"):
            await use(registry, ["damaged"])
        await use(registry, "a")
    assert registry.find("a").slot.loads == 1
    await serve_instead(registry, [Model(FakeSlot("damaged"), ["damaged"])])
    with pytest.raises(CheckpointError):
        await use(registry, ["damaged"])


async def test_only_an_operator_cuts_short_the_stay_of_a_model_that_another_tenant_uses():
    registry = registry_of(1, a=1)

    async def stay_after(tenant, seconds):
        current_tenant.set(tenant)
        with await registry.lease("a") as model:
            registry.loader.keep_alive(model.slot, seconds)
        return model.slot.keep_alive

    assert await stay_after(Tenant("ann"), 60) == 60
    assert await stay_after(Tenant("bob"), 0) == 60
    assert await stay_after(Tenant("bob"), 90) == 90
    assert await stay_after(Tenant("boss", is_operator=True), 30) == 30


async def test_a_classifier_can_lease_its_engine_again_while_an_unload_waits_for_it():
    registry = registry_of(1, a=1)
    with await registry.lease("a") as model:
        model.slot.stays = True
        unload = asyncio.create_task(registry.loader.unload(model.slot))
        await asyncio.sleep(0)
        await asyncio.wait_for(use(registry, "a"), 30)
    await unload
    assert loaded(registry) == ""


async def test_new_weights_whose_caller_left_do_not_stay_loaded_without_a_name():
    registry = registry_of(2, on_demand=False, a=1)
    await registry.start()
    new = FakeSlot("new", on_demand=False)
    may_load = threading.Event()
    load = new.load
    new.load = lambda *settings: may_load.wait() and load(*settings)
    move = asyncio.create_task(serve_instead(registry, [Model(new, ["a"])]))
    await until(lambda: new in registry.loader.claims)
    move.cancel()
    await asyncio.wait([move])
    may_load.set()
    await asyncio.wait_for(until(lambda: new not in registry.loader.claims), 30)
    assert (new.loads, registry.find("a").llm.config.model) == (1, "a")


async def test_a_crowd_shares_scans_and_a_model_that_was_deleted_is_unknown(monkeypatch):
    stored = [StoredModel("m", (), "folder", "m", None, Path("m"), 1, 0.0)]
    scans = []
    monkeypatch.setattr(machine, "stored_models", lambda *folders: scans.append(folders) or stored)
    registry = Registry([], machine=machine.Machine(FakeSlot("any")))
    await asyncio.gather(*(registry.look_for("other") for _ in range(50)))
    assert (registry.names, len(scans)) == (["m"], 2)
    stored.clear()
    with pytest.raises(UnknownModelError):
        await registry.lease("m")


async def test_a_crowd_shares_one_reading_of_an_unloaded_models_files(monkeypatch):
    readings = []
    monkeypatch.setattr(description, "_read", readings.append)
    slot = FakeSlot("a")
    await asyncio.gather(*(description.describe(slot) for _ in range(50)))
    assert readings == [slot]


async def test_an_entry_that_loads_on_demand_is_found_before_any_request():
    registry = registry_of(1, a=1)
    await registry.start()
    assert (registry.find("a").slot.path, loaded(registry)) == (Path("a"), "")
    await serve_instead(registry, [Model(FakeSlot("b"), ["b"])])
    assert (registry.find("b").slot.path, loaded(registry)) == (Path("b"), "")


async def test_only_so_many_wait_for_a_load():
    registry = Registry([Model(FakeSlot("a", max_num_queued_reqs=2), ["a"])])
    outcomes = await asyncio.gather(*(use(registry, "a") for _ in range(3)), return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [type(None), type(None), OverloadedError]


@pytest.mark.parametrize("seed", range(3))
async def test_a_crowd_that_comes_and_goes_stays_within_the_budget_and_is_all_served(seed):
    registry = registry_of(4, a=1, b=1, c=2, d=3, e=4)
    chance = random.Random(seed)

    async def request(name):
        with await registry.lease(name) as model:
            engine = model.llm
            for _ in range(chance.randrange(5)):
                await asyncio.sleep(0)
            assert (engine.config.model, engine.is_running, model.llm) == (name, True, engine)
            assert sum(llm.config.engine_memory_bytes for llm in registry.engines) <= 4 * GIB
            registry.loader.keep_alive(model.slot, chance.choice([0, 300, 300]))

    async def client():
        for _ in range(40):
            name = chance.choice("abcde")
            is_unload = chance.random() < 0.1
            task = asyncio.create_task(registry.loader.unload(registry.find(name).slot) if is_unload else request(name))
            if chance.random() < 0.2:
                await asyncio.sleep(0.0005)
                task.cancel()
            else:
                await task

    await asyncio.gather(*(client() for _ in range(16)))
    for slot in registry.slots:
        await registry.loader.unload(slot)
    await until(lambda: not any(slot.loading for slot in registry.slots))
    assert not any(slot.leases or slot.waiting or slot.closers for slot in registry.slots)


async def test_keep_alive_unloads_only_a_model_that_was_not_named():
    registry = Registry([Model(FakeSlot("a", on_demand=False), ["a"]), Model(FakeSlot("b"), ["b"])])
    for name in "ab":
        with await registry.lease(name) as model:
            registry.loader.keep_alive(model.slot, 0)
            await asyncio.sleep(0)
            assert model.is_loaded
    await until(lambda: loaded(registry) == "a")
    await use(registry, "b")
    assert [slot.keep_alive for slot in registry.slots] == [math.inf, loader.KEEP_ALIVE_SECONDS]


@dataclass(frozen=True)
class Mark:
    text: str

    async def attach(self, llm):
        return f"{self.text} on {llm.config.model}"


async def test_a_name_moves_to_new_weights_with_its_adapters_while_a_request_keeps_the_old():
    registry = registry_of(2, on_demand=False, old=1)
    registry.give([*registry.given, Model(registry.slots[0], ["tuned"], attachment=Mark("mark"), parent="old")])
    with await registry.lease("tuned") as before:
        engine = before.llm
        await serve_instead(registry, [Model(FakeSlot("new", on_demand=False), ["old"])])
        with await registry.lease("tuned") as after:
            assert (before.attached, after.attached, engine.is_running) == ("mark on old", "mark on new", True)
    await until(lambda: not engine.is_running)


@pytest.mark.parametrize(("weights", "size", "words"), [("damaged", 1, "damaged"), ("new", 2, "old and the new")])
async def test_a_name_that_cannot_move_keeps_its_weights(weights, size, words):
    registry = registry_of(2, on_demand=False, a=1)
    await registry.start()
    with pytest.raises(ConfigError, match=words):
        await serve_instead(registry, [Model(FakeSlot(weights, size, on_demand=False), ["a"])])
    assert (registry.find("a").llm.config.model, registry.find("a").llm.is_running) == ("a", True)


async def test_named_models_divide_what_is_spare_and_others_take_a_third(monkeypatch):
    needs = {"chat": Needs(("host",), 2 * GIB, 3 * GIB, 20 * GIB), "embedder": Needs(("host",), GIB, GIB, GIB)}
    monkeypatch.setattr(budget, "measure", lambda config, path: needs[config.model])
    named = [FakeSlot(name, on_demand=False) for name in ("chat", "chat", "embedder")]
    plan = Budget(15 * GIB)
    plan.plan(named)
    assert [plan.claim_for(slot).size / GIB for slot in (*named, FakeSlot("chat"))] == [7, 7, 1, 5]
    assert plan.claim_for(named[0], beside=Claim(named[0].config, 11 * GIB, ("host",))).size == 4 * GIB
    assert Budget(2 * GIB).claim_for(FakeSlot("chat")).config.engine_memory_bytes == 2 * GIB
