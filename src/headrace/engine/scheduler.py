"""Chooses the tokens of each step.

There are no phases: a sequence has tokens and a count of those computed. Streams, which lack one token, go first.
The rest of the step goes to prompts, and to streams whose grammar has just forced some tokens. Among several tenants,
steps are short, and each in its turn takes what it can use of what is left. Nothing here looks at more than a fixed
number of waiting sequences in a step.
"""

import math
from collections import deque

from headrace.engine import preemption
from headrace.engine.batch import Batch
from headrace.engine.generation import Generation
from headrace.engine.pacer import Pacer
from headrace.engine.page_tree import Match, PageTable
from headrace.engine.pooled_input import PooledInput
from headrace.engine.prefix_cache import PrefixCache
from headrace.engine.request import GenerationRequest, PoolingRequest, Request
from headrace.engine.sequence import Sequence
from headrace.engine.shares import Shares
from headrace.engine.stops import Stops
from headrace.engine.tenant_queue import MAX_OVERTAKES, TenantQueue


class Scheduler:
    def __init__(
        self, cache: PrefixCache, pacer: Pacer, stops: Stops, max_sequences: int, max_tokens: int, in_order: bool
    ) -> None:
        self.sequences: dict[int, dict[int, Sequence]] = {}  # by request and choice; an unfinished request has one
        self.running: dict[PageTable, Sequence] = {}
        self.waiting = 0  # choices, with a sequence or without
        self.preemptions = 0
        self.capped_turns = 0  # that were lost to a tenant's `max_running`
        self._max_sequences = min(max_sequences, max_tokens)
        self._cache = cache
        self._pacer = pacer
        self._stops = stops
        self._max_tokens = max_tokens
        self._shares = Shares(in_order)

    def add(self, request: Request) -> None:
        """Only the first choice gets a sequence now. Each of the others is made when the one before it starts."""
        self._shares.enter(request)
        self.sequences[request.number] = {}
        self.waiting += len(request.unmade)
        self._make_sequence(request)

    def cancel(self, request: Request, choice: int | None = None) -> None:
        """Drop one choice, or all of them."""
        kept = [] if choice is None else [unmade for unmade in request.unmade if unmade != choice]
        self.waiting -= len(request.unmade) - len(kept)
        request.unmade = kept
        for sequence in list(self.sequences[request.number].values()):
            if choice in (None, sequence.choice):
                self.remove(sequence)

    def remove(self, sequence: Sequence) -> None:
        request = sequence.request
        tenant = self._shares.queue_of(request)
        if sequence in tenant.running:
            self._stop(sequence)
        else:
            tenant.dequeue(sequence)
            self.waiting -= 1
        if tenant.protected is sequence:
            tenant.protected = None
        if self._is_followed(sequence):
            self._make_sequence(request)
        del self.sequences[request.number][sequence.choice]
        if not self.sequences[request.number]:
            del self.sequences[request.number]

    def schedule(self) -> Batch:
        """Plan a step, starting and preempting as needed. It is empty if all that it looked at had to move back."""
        is_shared = self._shares.begin_step()
        self._extend_running()
        batch = Batch(self._pacer, self._max_tokens)
        if is_shared:
            self._fill_shared(batch)
        else:
            for tenant in self._shares.tenants:
                self._fill_alone(batch, tenant)
        return batch

    def _fill_alone(self, batch: Batch, tenant: TenantQueue) -> None:
        """The step is as long as its streams need."""
        streams = tenant.streams()
        assured = self._max_tokens - self._max_tokens // 2  # the other half is the prompts', if they want it
        for sequence in streams[:assured]:
            batch.add_stream(sequence)
        batch.max_work = batch.work + self._pacer.prompt_budget(batch.work)
        self._add_prompts(batch, tenant)
        self._add_streams(batch, streams[assured:], self._max_tokens, math.inf)
        _rotate(batch, tenant, streams)

    def _fill_shared(self, batch: Batch) -> None:
        """The step's length is fixed, so streams that are past their tenant's share take turns."""
        batch.max_work = self._pacer.shared_budget()
        for tenant in self._shares.in_turn(min(batch.max_work, batch.max_tokens)):
            if batch.is_full:
                break
            streams = tenant.streams()
            halfway_tokens = (batch.tokens + batch.max_tokens) / 2
            halfway_work = (batch.work + batch.max_work) / 2
            self._add_streams(batch, streams, halfway_tokens, halfway_work)
            self._add_prompts(batch, tenant)
            self._add_streams(batch, streams, batch.max_tokens, batch.max_work)
            _rotate(batch, tenant, streams)
        self._shares.charge(batch)

    def _extend_running(self) -> None:
        """Find pages for each running sequence's newest tokens, by preempting if there are none."""
        for table, sequence in list(self.running.items()):
            while table in self.running and not self._cache.extend(table, len(sequence.tokens)):
                self._preempt(preemption.victim_of_growth(self._shares.tenants))

    def _add_streams(self, batch: Batch, streams: list[Sequence], max_tokens: float, max_work: float) -> None:
        for sequence in streams:
            if batch.has_reached(max_tokens, max_work):
                break
            if sequence.table in self.running and sequence not in batch.chunks:
                batch.add_stream(sequence)

    def _add_prompts(self, batch: Batch, tenant: TenantQueue) -> None:
        if batch.is_full or not tenant.has_prompts:
            return
        for sequence in tenant.due_for_recheck():
            self._look_up(sequence)
            tenant.rerank(sequence)
        oldest = tenant.oldest_prompt()
        candidates = deque(tenant.best_prompts())
        is_followed = self._is_followed(oldest)
        before = len(batch.prompts)
        is_rescued = tenant.overtakes >= MAX_OVERTAKES and self._give_turn(batch, oldest)
        if is_rescued and tenant.protected is None:
            tenant.protected = oldest
        if is_rescued and is_followed and oldest.tokens_behind and oldest in tenant.running:
            candidates.appendleft(self._latest_sequence(oldest.request))  # one input a turn would hardly move it on
        self._give_turns(batch, tenant, candidates)
        if is_rescued or oldest in batch.prompts:
            tenant.overtakes = 0
        elif len(batch.prompts) > before:
            tenant.overtakes += 1

    def _give_turns(self, batch: Batch, tenant: TenantQueue, candidates: deque[Sequence]) -> None:
        may_start = True
        while candidates and not batch.is_full:
            sequence = candidates.popleft()
            if sequence in tenant.running:
                self._give_turn(batch, sequence)
            elif may_start:
                self._look_up(sequence)
                if tenant.rerank(sequence):  # the prefix that it counted on has been evicted
                    continue
                is_followed = self._is_followed(sequence)
                may_start = self._give_turn(batch, sequence)
                if is_followed and sequence in tenant.running:
                    candidates.appendleft(self._latest_sequence(sequence.request))

    def _give_turn(self, batch: Batch, sequence: Sequence) -> bool:
        """False if the sequence has to wait for a slot, for pages, or for a step with room for all of it."""
        if sequence not in batch.chunks and not batch.can_hold(sequence):
            return False
        if sequence.table not in self.running:
            writer = self._look_up(sequence).awaits
            if writer:
                sequence = self.running[writer]  # lend this turn to the one that computes our prefix
            elif self._make_room(batch, sequence):
                self._start(batch, sequence)
            else:
                if self._shares.queue_of(sequence.request).is_capped:  # it could not use what comes free
                    self.capped_turns += 1
                else:
                    batch.is_blocked = True
                return False
        if sequence not in batch.chunks:
            batch.add_prompt(sequence, self._stops.tokens_ahead(sequence))
        return True

    def _make_room(self, batch: Batch, sequence: Sequence) -> bool:
        """Preempt those that must give way to a waiting sequence, until it fits. False if it does not."""
        tenants = self._shares.tenants
        own = self._shares.queue_of(sequence.request)
        may_take_free_room = not batch.is_blocked
        while True:
            pages = self._cache.pages_to_attach(sequence.match, len(sequence.tokens))
            # Leave each running sequence a page to grow into, or the newcomer would be preempted at once.
            lacks_pages = pages + len(self.running) > self._cache.available
            lacks_slot = len(self.running) >= self._max_sequences or not may_take_free_room
            if own.is_capped:
                victim = preemption.outranked(sequence, own, spared=batch.prompts)
            elif lacks_pages:
                victim = preemption.victim_for_pages(sequence, pages, own, tenants, spared=batch.prompts)
            elif lacks_slot or not self._cache.memories_can_attach(sequence.match, sequence.tokens, len(self.running)):
                victim = preemption.victim_for_slot(sequence, own, tenants, spared=batch.prompts)
            else:
                return True
            if victim is None:
                return False
            batch.drop_stream(victim)
            self._preempt(victim)
            may_take_free_room = True
            if self._look_up(sequence).awaits:  # the victim's last page may have been part of the match
                return False

    def _start(self, batch: Batch, sequence: Sequence) -> None:
        tenant = self._shares.queue_of(sequence.request)
        tenant.dequeue(sequence)
        self.waiting -= 1
        tenant.running[sequence] = None
        self.running[sequence.table] = sequence
        batch.copies += self._cache.attach(sequence.table, sequence.tokens, sequence.match)
        sequence.start()
        if self._is_followed(sequence):
            self._make_sequence(sequence.request)

    def _stop(self, sequence: Sequence) -> None:
        del self._shares.queue_of(sequence.request).running[sequence]
        del self.running[sequence.table]
        self._cache.release(sequence.table, sequence.tokens)

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self._enqueue(sequence)
        self.waiting += 1
        self.preemptions += 1

    def _make_sequence(self, request: Request) -> None:
        sequence = _new_sequence(request, request.unmade.pop(0))
        self.sequences[request.number][sequence.choice] = sequence
        self._enqueue(sequence)

    def _latest_sequence(self, request: Request) -> Sequence:
        return next(reversed(self.sequences[request.number].values()))

    def _is_followed(self, sequence: Sequence) -> bool:
        """Whether the request's next choice is waiting for this one to leave the queue."""
        return bool(sequence.request.unmade) and sequence is self._latest_sequence(sequence.request)

    def _enqueue(self, sequence: Sequence) -> None:
        self._look_up(sequence)
        self._shares.queue_of(sequence.request).enqueue(sequence)

    def _look_up(self, sequence: Sequence) -> Match:
        sequence.match = self._cache.match(sequence.tokens, sequence.reusable, sequence.table.scope, sequence.match)
        return sequence.match


def _new_sequence(request: Request, choice: int) -> Sequence:
    if isinstance(request, PoolingRequest):
        return PooledInput(request, choice)
    assert isinstance(request, GenerationRequest)
    return Generation(request, choice)


def _rotate(batch: Batch, tenant: TenantQueue, streams: list[Sequence]) -> None:
    """The streams that found no room go first in the next step."""
    for sequence in reversed(streams):
        if sequence not in batch.chunks and sequence in tenant.running:
            tenant.running.move_to_end(sequence, last=False)
