"""Loads engines as requests need them, and unloads idle ones to make room. It runs on the server's loop."""

import asyncio
import logging
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import IO

from headrace.errors import EngineDeadError, HeadraceError, OverloadedError
from headrace.llm.async_llm import is_healthy
from headrace.metrics.recorder import UnloadCause
from headrace.registry.budget import Budget, Claim
from headrace.registry.line import Line, Load
from headrace.registry.model import Model
from headrace.registry.slot import Slot
from headrace.tasks import on_own_thread, start_shared
from headrace.tenants import current_tenant

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 300.0
PATIENCE_SECONDS = 1.0  # a load waits this long for a model to fall idle by itself


class Lease:
    """The model stays loaded until the `with` block ends."""

    def __init__(self, loader: "Loader", model: Model) -> None:
        self.model = model
        self._loader = loader

    def __enter__(self) -> Model:
        self._loader.enter(self.model.slot)
        return self.model

    def __exit__(self, *_: object) -> None:
        self._loader.leave(self.model.slot)


class Loader:
    def __init__(self, budget: Budget | None = None, keep_alive: float = KEEP_ALIVE_SECONDS) -> None:
        self.budget = budget or Budget()
        self.claims: dict[Slot, Claim] = {}  # from before an engine's process starts until it has ended
        self.after_load: Callable[[Slot], None] = lambda slot: None
        self.after_failure: Callable[[Slot, HeadraceError], None] = lambda slot, error: None
        self._keep_alive = keep_alive
        self._numbered = 0
        self._turns: IO[bytes] | None = None
        self._line = Line(self.budget, self.claims)
        self._changed = asyncio.Event()
        self._is_closed = False

    async def plan(self, slots: Sequence[Slot], is_open_ended: bool) -> None:
        """Divide the memory and the cores among these. If `is_open_ended`, others may join them."""
        if len(slots) > 1 or is_open_ended:
            self.expect_several()
        await on_own_thread(partial(self.budget.plan, [slot for slot in slots if not slot.on_demand]))

    def expect_several(self) -> None:
        """Until then, an engine has the machine to itself."""
        self.budget.is_in_force = True
        self._turns = self._turns or tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)

    def adopt(self, slot: Slot) -> None:
        """Take charge of an engine that has been loaded already."""
        self._admit(slot, Claim(slot.config))

    async def has_room_for(self, slot: Slot) -> bool:
        if slot in self.claims:
            return True
        claim = await on_own_thread(partial(self.budget.claim_for, slot))
        return self.budget.fits(claim, self.claims.values())

    async def lease(self, model: Model, beside: Slot | None = None) -> Lease:
        """The engine `beside` is not unloaded to make room."""
        slot = model.slot
        if slot.closers or not model.is_loaded:
            if slot.waiting >= slot.config.max_num_queued_reqs:
                raise OverloadedError("the server is overloaded: too many wait for this model (max_num_queued_reqs)")
            slot.waiting += 1
            began = time.monotonic()
            try:
                await self._wait_for(model, beside)
            finally:
                slot.waiting -= 1
                if slot.metrics:
                    slot.metrics.totals.wait_seconds["model"] += time.monotonic() - began
        return Lease(self, model)

    async def attach(self, model: Model) -> None:
        """Makes its attachment ready. Only under a lease on its engine, which may be another model's."""
        attaching = model.slot.attaching
        if model.attachment:
            if model not in attaching:
                attaching[model] = start_shared(self._attach(model))
            await asyncio.shield(attaching[model])

    def enter(self, slot: Slot) -> None:
        slot.leases += 1
        slot.tenants.add(current_tenant.get().name)
        _cancel_expiry(slot)

    def leave(self, slot: Slot) -> None:
        slot.leases -= 1
        slot.last_used = time.monotonic()
        self._rest_if_idle(slot)

    def keep_alive(self, slot: Slot, seconds: float) -> None:
        """How long an engine that was loaded on demand stays once it is idle. It holds until that engine ends.

        Only an operator can cut short the stay of one that another tenant has used.
        """
        tenant = current_tenant.get()
        may_shorten = tenant.is_operator or slot.tenants <= {tenant.name}
        if slot.on_demand and (may_shorten or seconds > slot.keep_alive):
            slot.keep_alive = seconds
            self._rest_if_idle(slot)

    def retire(self, slot: Slot) -> None:
        slot.is_retired = True
        self._rest_if_idle(slot)

    async def unload(self, slot: Slot) -> None:
        """Returns once the engine has finished its requests and ended. New ones wait, and then load it again."""
        with nullcontext() if slot.stays else self._closing(slot):  # those who hold such a one may lease it again
            while slot in self.claims:
                if slot.is_idle:
                    self._begin_unload(slot, "asked", "as asked")
                await self._changed.wait()

    def close(self) -> None:
        """End every engine now. Running requests fail."""
        self._is_closed = True
        for slot in list(self.claims):
            if slot.llm:
                slot.llm.shutdown()
            slot.end_process()
        if self._turns:
            self._turns.close()

    async def _wait_for(self, model: Model, beside: Slot | None) -> None:
        slot = model.slot
        while slot.closers:
            await self._changed.wait()
        with Lease(self, model):  # so that an engine serves all who waited for it before it can be unloaded
            if slot.llm is None or slot.loading:
                slot.failures.check()
                slot.loading = slot.loading or start_shared(self._load(slot, beside))
                await asyncio.shield(slot.loading)
            await self.attach(model)

    async def _attach(self, model: Model) -> object:
        assert model.attachment and model.slot.llm
        with Lease(self, model):
            try:
                return await model.attachment.attach(model.slot.llm)
            except BaseException:
                del model.slot.attaching[model]  # the next request tries again
                raise

    async def _load(self, slot: Slot, beside: Slot | None) -> None:
        try:
            kept = self.claims.get(beside) if beside else None
            claim = await on_own_thread(partial(self.budget.claim_for, slot, kept))
            await self._wait_for_room(Load(slot, claim, beside))
            if slot.leases:  # or all who asked for it have left
                await self._start_engine(slot, claim)
        except HeadraceError as error:
            self.after_failure(slot, error)
            raise
        finally:
            slot.loading = None
            self._rest_if_idle(slot)

    async def _start_engine(self, slot: Slot, claim: Claim) -> None:
        self._admit(slot, claim)
        turns = self._turns.fileno() if self._turns and claim.wants_most_cores else None
        try:
            llm = await on_own_thread(partial(slot.load, claim.config, turns))
        except BaseException as error:
            slot.end_process()
            slot.failures.add(error)
            del self.claims[slot]
            self._announce_change()
            raise
        slot.failures.forget()
        await is_healthy(llm)  # it is watched from its first use, and may die before any request
        self.after_load(slot)

    def _admit(self, slot: Slot, claim: Claim) -> None:
        self.claims[slot] = claim
        slot.keep_alive = self._keep_alive if slot.on_demand else math.inf
        if slot.number is None:
            slot.number = self._numbered
            self._numbered += 1

    async def _wait_for_room(self, load: Load) -> None:
        try:
            with self._line.waiting(load):
                while load.slot.leases and not self._line.may_go(load):
                    await self._changed.wait()
                await self._make_room(load)
        finally:
            self._announce_change()  # to those behind it

    async def _make_room(self, load: Load) -> None:
        """Returns once the claim fits, or nobody wants it. Busy models cannot put it off for ever."""
        patience = asyncio.create_task(asyncio.sleep(PATIENCE_SECONDS))
        patience.add_done_callback(lambda _: self._announce_change())
        closed: set[Slot] = set()
        with ExitStack() as undo:
            undo.callback(patience.cancel)
            while load.slot.leases:
                if self._is_closed:
                    raise EngineDeadError("the server is shutting down")
                victims = self._line.victims(load)
                if not victims:
                    return
                if all(victim.is_idle or victim.unloading for victim in victims):
                    for victim in victims:
                        if victim.is_idle:
                            self._begin_unload(victim, "room", f"to make room for {load.slot.name}")
                elif patience.done():
                    for victim in victims:
                        if victim.leases and victim not in closed:
                            closed.add(victim)
                            undo.enter_context(self._closing(victim))
                await self._changed.wait()

    @contextmanager
    def _closing(self, slot: Slot) -> Iterator[None]:
        slot.closers += 1
        try:
            yield
        finally:
            slot.closers -= 1
            self._announce_change()

    def _rest_if_idle(self, slot: Slot) -> None:
        if slot.leases:
            return
        self._announce_change()
        _cancel_expiry(slot)
        seconds = 0 if slot.is_retired else slot.keep_alive
        if slot.is_idle and seconds < math.inf:
            unload = partial(self._begin_unload, slot, "asked" if slot.is_retired else "idle", "as it is idle")
            slot.expiry = asyncio.get_running_loop().call_later(seconds, unload)

    def _begin_unload(self, slot: Slot, cause: UnloadCause, reason: str) -> None:
        llm = slot.llm
        assert llm is not None
        logger.info("Unloading %s %s.", slot.name, reason)
        llm.metrics.totals.unloads[cause] += 1
        _cancel_expiry(slot)
        slot.llm = None
        slot.tenants.clear()
        slot.attaching.clear()
        slot.closers += 1

        async def finish() -> None:
            try:
                await on_own_thread(slot.end_process)
            finally:
                llm.shutdown()
                del self.claims[slot]
                slot.unloading = None
                slot.closers -= 1
                self._announce_change()

        slot.unloading = start_shared(finish())

    def _announce_change(self) -> None:
        """Wakes all who wait now."""
        self._changed.set()
        self._changed.clear()


def _cancel_expiry(slot: Slot) -> None:
    if slot.expiry:
        slot.expiry.cancel()
        slot.expiry = None
