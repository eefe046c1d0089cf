"""The requests in flight: hands them to the engine, and each step's tokens to their mailboxes."""

import asyncio
import itertools
import time
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from headrace.checkpoints.adapters.files import AdapterFiles
from headrace.delivery.adapter_places import AdapterPlaces, Wait
from headrace.delivery.mailbox import Mailbox
from headrace.delivery.payer import Payer
from headrace.delivery.vector_box import VectorBox
from headrace.engine.messages import Abort, AdapterLoaded, Add, Pool, Refused, SetPins, Stats, Step, Update
from headrace.errors import EngineDeadError, HeadraceError, InvalidRequestError, OverloadedError, QuotaError
from headrace.metrics.recorder import Recorder
from headrace.process.engine_process import EngineProcess
from headrace.process.link import EngineLink
from headrace.process.supervisor import Supervisor
from headrace.tenants.usage import Bill, current_bill

Box = Mailbox | VectorBox


class StandingRefusal(NamedTuple):
    """The engine's word that, for a moment, it would refuse whatever a tenant sends at this priority or a later one."""

    refusal: Refused
    priority: int
    until: float


class Dispatcher:
    def __init__(self, supervisor: Supervisor, recorder: Recorder) -> None:
        self.mailboxes: dict[int, Box] = {}  # by the engine's number for the request, which is never used again
        self.numbers: dict[str, int] = {}  # by the caller's id, which may be
        self.next_number = itertools.count().__next__
        self._supervisor = supervisor
        self._recorder = recorder
        self._config = recorder.config
        self._unanswered: dict[int, Add | Pool] = {}  # the requests that have had no token yet
        self._link = EngineLink(supervisor.process, self, self._config.step_timeout)
        self._successors: list[EngineProcess] = []  # a new engine, until `connect` takes it
        self._payers: dict[int, Payer] = {}  # of every request
        self._standing_refusals: dict[str, StandingRefusal] = {}  # by tenant
        self._pins: SetPins | None = None  # if they are no longer those that an engine starts with
        self._closed = False
        self.adapters = AdapterPlaces(recorder.info.adapter_places, lambda message: self._link.send(message))
        self._waits: dict[int, Wait] = {}  # of the requests that have an adapter
        recorder.count_held = self.adapters.count_waiting

    @property
    def stats(self) -> Stats:
        return self._recorder.stats

    @property
    def has_work(self) -> bool:
        return bool(self.mailboxes) or self.adapters.is_loading

    def connect(self) -> EngineLink:
        """The link to a running engine. Raises EngineDeadError while there is none."""
        if self._successors and not self._closed:
            self._link = EngineLink(self._successors.pop(), self, self._config.step_timeout)
            self._recorder.totals.engine_restarts += 1
            if self._pins:
                self._link.send(self._pins)
        self._link.attach()
        return self._link

    def check_admission(self, tenant: str, priority: int) -> None:
        """Raise OverloadedError if the engine has said that it would refuse such a request."""
        standing = self._standing_refusals.get(tenant)
        if standing and priority >= standing.priority and time.monotonic() < standing.until:
            raise self._overloaded(standing.refusal, current_bill.get())

    def add(
        self, message: Add | Pool, mailbox: Box, bills_prompt: bool = True, adapter: AdapterFiles | None = None
    ) -> None:
        link = self.connect()
        if mailbox.request_id in self.numbers:
            raise InvalidRequestError(f"request_id {mailbox.request_id!r} is already running", "request_id")
        if adapter:
            message.scope = message.scope._replace(adapter=adapter.digest)
            self._ask_for_place(message, adapter)
        else:
            link.send(message)
        self.mailboxes[message.request] = mailbox
        self.numbers[mailbox.request_id] = message.request
        self._payers[message.request] = Payer.of_this_task(message.scope.tenant, bills_prompt)
        self._unanswered[message.request] = message

    def pin(self, prompts: list[list[int]]) -> None:
        """Replace the pinned prefixes, in this engine and in any that follows it."""
        self._pins = SetPins(prompts)
        self._link.send(self._pins)

    def sequences_of(self, tenant: str) -> int:
        """Its unfinished choices, running or waiting."""
        numbers = (number for number, payer in self._payers.items() if payer.tenant == tenant)
        return sum(self.mailboxes[number].unfinished for number in numbers)

    def abort(self, request_id: str) -> None:
        number = self.numbers.get(request_id)
        if number is None:
            return
        payer = self._payers[number]
        payer.bill.abort()
        self._link.send(Abort(number))
        self._standing_refusals.pop(payer.tenant, None)  # its queue may no longer be long
        self.mailboxes[number].put_abort()
        self._finish(number)

    def close(self) -> None:
        self._closed = True
        death = EngineDeadError("the engine has been shut down")
        self._link.close(death)
        self._supervisor.stop()
        for process in self._successors:
            process.close()
        self._fail_all(death)

    def on_step(self, step: Step) -> None:
        arrived = time.monotonic()
        for number, keywords in step.unenforced.items():
            mailbox = self.mailboxes.get(number)
            if isinstance(mailbox, Mailbox):
                mailbox.unenforced = keywords
        for number in step.admitted:
            mailbox = self.mailboxes.get(number)
            if isinstance(mailbox, Mailbox):
                mailbox.admit()
        tokens = 0
        streams = 0
        for update in step.updates:
            mailbox = self.mailboxes.get(update.request)
            if mailbox is None:  # aborted since the step began
                continue
            if isinstance(mailbox, VectorBox):
                self._deliver_vectors(update, mailbox)
                continue
            choice = mailbox.choices[update.choice]
            had = choice.length  # a choice takes no tokens after a stop string, and those are not counted
            try:
                self._deliver(update, mailbox, is_first=not had)
            except Exception as error:  # its reader gets it, and the rest of the step is not lost
                self._link.send(Abort(update.request))
                mailbox.fail(error)
            added = choice.length - had
            self._payers[update.request].bill.add_output(added)
            tokens += added
            if had:
                streams += 1
            if update.param and update.request in self._unanswered:
                self._forget(update.request)  # the client's mistake, such as a wrong schema, and no failed answer
            elif not mailbox.unfinished:
                self._finish(update.request)
        self._recorder.step(step.stats, tokens, streams, arrived)

    def on_refusal(self, refusal: Refused) -> None:
        request = self._unanswered.get(refusal.request)
        if request is None:  # aborted meanwhile
            return
        if refusal.closed_seconds:
            until = time.monotonic() + refusal.closed_seconds
            self._standing_refusals[request.scope.tenant] = StandingRefusal(refusal, request.priority, until)
        error = self._overloaded(refusal, self._payers[refusal.request].bill)
        self._forget(refusal.request).fail(error)

    def on_adapter(self, answer: AdapterLoaded) -> None:
        self._recorder.totals.adapter_loads += 1
        self.adapters.on_loaded(answer)

    def on_death(self, death: EngineDeadError) -> None:
        self._fail_all(death)
        self._supervisor.restart(death, partial(self._take_over, asyncio.get_running_loop()))

    def _take_over(self, loop: asyncio.AbstractEventLoop, process: EngineProcess) -> None:
        """From the supervisor's thread. If the loop has closed meanwhile, the next request connects."""

        def watch() -> None:
            with suppress(EngineDeadError):
                self.connect()

        self._successors.append(process)
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(watch)

    def _ask_for_place(self, message: Add | Pool, adapter: AdapterFiles) -> None:
        """The engine hears of the request once its adapter has a place."""
        if message.refusable and not self.adapters.holds(adapter):
            self._make_room_to_wait(message)
        on_end = partial(self._end_wait, message, time.monotonic())
        wait = Wait(adapter, on_end, message.scope.tenant, self._priority(message))
        self.adapters.ask(wait)
        self._waits[message.request] = wait

    def _make_room_to_wait(self, message: Add | Pool) -> None:
        """As in the engine's queue, a tenant keeps its part of a full one, and its last request gives way."""
        waiting = self.adapters.waiting
        tenant = message.scope.tenant
        cap = message.terms.max_waiting
        limit = self._config.max_num_queued_reqs
        if cap is not None and waiting[tenant] >= cap:
            cause = f"this key may have {cap} requests waiting"
            refusal = Refused(message.request, "max_waiting", cause, retry_after=1, is_quota=True)
        elif waiting.total() >= limit and waiting[tenant] >= limit / len({*waiting, tenant}):
            refusal = Refused(message.request, "max_num_queued_reqs", "too many wait for their adapters", retry_after=1)
        else:
            return
        unplaced = (self._unanswered[number] for number, wait in self._waits.items() if wait.place is None)
        rivals = [other for other in unplaced if other.scope.tenant == tenant and other.refusable]
        last = max([*rivals, message], key=lambda each: (self._priority(each), each.request))
        if last is message:
            raise self._overloaded(refusal, current_bill.get())
        self.on_refusal(replace(refusal, request=last.request))

    def _priority(self, message: Add | Pool) -> int:
        return message.priority if self._config.scheduling_policy == "priority" else 0

    def _end_wait(self, message: Add | Pool, began: float, end: int | HeadraceError) -> None:
        message.held_seconds = time.monotonic() - began
        self._recorder.totals.wait_seconds["adapter"] += message.held_seconds
        if isinstance(end, HeadraceError):
            self.mailboxes[message.request].fail(end)
            self._finish(message.request)
        else:
            message.adapter = end
            self._link.send(message)

    def _deliver(self, update: Update, mailbox: Mailbox, is_first: bool) -> None:
        if mailbox.put(update):
            self._link.send(Abort(update.request, update.choice))
        elif update.finish_reason == "error" and not mailbox.unfinished:
            self._link.send(Abort(update.request))  # its other choices
        if is_first and update.tokens and update.request in self._unanswered:
            mailbox.admit()
            self._note_first_token(self._unanswered.pop(update.request), update.cached_tokens or 0, mailbox)

    def _deliver_vectors(self, update: Update, box: VectorBox) -> None:
        box.put(update)
        if update.finish_reason == "error":
            self._link.send(Abort(update.request))  # its other inputs
        else:
            self._note_first_token(self._unanswered[update.request], update.cached_tokens or 0, box)
        self._finish(update.request)

    def _note_first_token(self, request: Add | Pool, cached_tokens: int, mailbox: Box) -> None:
        waits = self._recorder.first_token(request, cached_tokens, mailbox.metrics)
        self._payers[request.request].note_first_token(request, cached_tokens, waits)

    def _overloaded(self, refusal: Refused, bill: Bill) -> OverloadedError:
        bill.refuse(refusal.setting)
        cause = f"{refusal.cause} ({refusal.setting})"
        if refusal.is_quota:
            return QuotaError(f"rate limit reached: {cause}", refusal.retry_after)
        self._recorder.totals.refused[refusal.setting] += 1
        return OverloadedError(f"the server is overloaded: {cause}", refusal.retry_after)

    def _fail_all(self, death: EngineDeadError) -> None:
        self.adapters.on_death(death)
        for number, mailbox in list(self.mailboxes.items()):
            mailbox.fail(EngineDeadError(*death.args))
            self._finish(number)
        self._recorder.stats = Stats(total_pages=self.stats.total_pages)  # the next engine counts from 0

    def _finish(self, number: int) -> None:
        mailbox = self._forget(number)
        self._recorder.finish(mailbox.finish_reasons, mailbox.lengths, mailbox.metrics)

    def _forget(self, number: int) -> Box:
        mailbox = self.mailboxes.pop(number)
        del self.numbers[mailbox.request_id]
        del self._payers[number]
        self._unanswered.pop(number, None)
        if number in self._waits:
            self.adapters.give_back(self._waits.pop(number))
        return mailbox
