"""Requests in, steps out. Knows nothing of processes or sockets."""

import logging
import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import count

from headrace.backends.interface import Backend, Chunk
from headrace.config import EngineConfig
from headrace.engine.admission import Admission
from headrace.engine.answers import Answers
from headrace.engine.batch import Batch
from headrace.engine.capacity import longest_sequence, new_cache
from headrace.engine.drafts.drafter import Drafter
from headrace.engine.drafts.speculator import Speculator
from headrace.engine.grammars.matcher import Matcher
from headrace.engine.messages import Abort, AdapterLoaded, Add, LoadAdapter, Pool, Refused, Stats, Update
from headrace.engine.pacer import Pacer
from headrace.engine.page_tree import Match
from headrace.engine.pins import Pins
from headrace.engine.request import GenerationRequest, PoolingRequest, Request
from headrace.engine.scheduler import Scheduler
from headrace.engine.sequence import Sequence
from headrace.engine.speedometer import Speedometer
from headrace.engine.stops import Stops
from headrace.errors import CheckpointError
from headrace.sampling import SamplingParams
from headrace.tenants import CacheScope

logger = logging.getLogger(__name__)

_STEPS_IN_TTFT = 10  # at least, if prompts alone decide a step's length
_TRIAL_TOKENS = 256
_TRIAL = CacheScope(tenant="\0trial")
_BAD_ARGUMENT = (ValueError, IndexError, TypeError, OverflowError)


class Engine:
    def __init__(
        self,
        config: EngineConfig,
        backend: Backend,
        pinned: Iterable[list[int]] = (),
        clock: Callable[[], float] = time.monotonic,
        own_adapter: str | None = None,
    ) -> None:
        info = backend.info
        self.info = info
        self._backend = backend
        self._clock = clock
        self._busy_since = clock()
        self._heeds_priority = config.scheduling_policy == "priority"
        self._pacer = Pacer(info, (config.max_ttft or math.inf) / _STEPS_IN_TTFT)
        self._speed = Speedometer(info)
        self.cache = new_cache(info, config.enable_prefix_caching)
        # With a target for the first token, short prompts that overtook would get every long one refused.
        in_order = config.max_ttft is not None or not self._heeds_priority
        self.admission = Admission(config, self._pacer, self._speed)
        stops = Stops(self.admission.backlog, info)
        self.scheduler = Scheduler(self.cache, self._pacer, stops, config.max_num_seqs, info.max_step_tokens, in_order)
        self._speculator: Speculator | None = None
        self._pins = Pins(self.cache, info)
        self._requests: dict[int, Request] = {}
        self._arrivals = count()
        self._seeds: dict[str, random.Random] = defaultdict(lambda: random.Random(config.seed))  # by tenant
        self._stats = Stats(total_pages=info.page_count)

        self._usual_adapter = None if own_adapter is None else 0  # the place for requests that name none
        if own_adapter:
            backend.load_adapter(0, own_adapter)

        self.max_model_len = longest_sequence(info, self.cache, None)
        self._pins.begin_with(pinned, self._compute)
        self.max_model_len = longest_sequence(info, self.cache, config.max_model_len)
        self._pins.room = self.max_model_len
        if config.max_ttft:  # admission needs a speed
            trial = [0] * min(_TRIAL_TOKENS, self.max_model_len // 2 or 1)
            if info.generates:
                self._compute(Add(-1, trial, SamplingParams(max_tokens=4, seed=0), [], _TRIAL))
            else:
                self._compute(Pool(-1, [trial], ("last",), scope=_TRIAL))

    @property
    def idle(self) -> bool:
        """Whether there is nothing to compute."""
        return not self.scheduler.sequences

    def speculate(self, drafters: list[Drafter], longest: int | None = None) -> None:
        """From now on, streams get drafts of up to that many tokens where they pay. The cheapest drafter is first."""
        self._speculator = Speculator(drafters, longest or self.info.max_draft, self.info, self.cache, self._clock)
        self._stats.drafts = self._speculator.counts

    def add(self, spec: Add | Pool) -> list[Refused]:
        """Returns the refusal of this request, or those of the requests that give way to it.

        A request with a grammar holds its place in the queue, but does not run before `release`.
        """
        request = self._new_request(spec)
        if request.adapter is None:
            request.adapter = self._usual_adapter
        request.match = self.cache.match(request.prompt, request.reusable, spec.scope, Match())
        self._requests[request.number] = request
        refusals = self._refuse(self.admission.judge(request, self._clock()))
        awaits_grammar = isinstance(spec, Add) and spec.grammar is not None
        if request.number in self._requests and not awaits_grammar:
            self._schedule(request)
        return refusals

    def release(self, number: int, grammar: Matcher) -> None:
        request = self._requests[number]
        assert isinstance(request, GenerationRequest)
        request.grammar = grammar
        self._schedule(request)

    def refuse_overdue(self) -> list[Refused]:
        """Call this before each step."""
        return self._refuse(self.admission.overdue(self._clock()))

    def refuse_surplus(self) -> list[Refused]:
        """Call this after each step."""
        return self._refuse(self.admission.surplus())

    def is_safe(self, number: int) -> bool:
        """Whether a request is unlikely to be refused yet."""
        return self.admission.is_safe(self._requests[number])

    def abort(self, abort: Abort) -> None:
        if request := self._requests.get(abort.request):
            if request.number in self.scheduler.sequences:
                self.scheduler.cancel(request, abort.choice)
            self._forget_if_ended(request)

    def pin(self, prompts: list[list[int]]) -> None:
        """Keep these prompts in place of the pinned ones. New ones are computed beside the other work."""
        for number in self._pins.abandon():
            self.abort(Abort(number))
        for spec in self._pins.change_to(prompts):
            self.add(spec)

    def load_adapter(self, message: LoadAdapter) -> AdapterLoaded:
        try:
            self._backend.load_adapter(message.place, message.path)
        except CheckpointError as error:
            return AdapterLoaded(message.place, str(error))
        return AdapterLoaded(message.place)

    def step(self) -> list[Update]:
        """Compute one batch. The engine must not be idle."""
        began = self._clock()
        batch = self.scheduler.schedule()
        if not batch.chunks:
            return []
        self.admission.record(batch)
        if self._speculator:
            self._speculator.add_drafts(batch)
        scheduled = self._clock()
        answers = self._run(batch)
        backend_seconds = self._clock() - scheduled
        updates = self._accept(batch.chunks, answers) if answers else self._run_apart(batch)
        if self._speculator and answers:
            self._speculator.learn(batch, backend_seconds)

        ended = self._clock()
        self._pacer.record(batch.work, backend_seconds)
        self._speed.record(batch, ended - self._busy_since)
        self._busy_since = ended
        stats = self._stats
        stats.steps += 1
        stats.computed_tokens += batch.tokens
        stats.backend_seconds += backend_seconds
        stats.engine_seconds += ended - began - backend_seconds
        return updates

    def stats(self) -> Stats:
        stats = self._stats
        stats.running = len(self.scheduler.running)
        stats.waiting = self.scheduler.waiting
        stats.used_pages = self.cache.used_pages
        stats.preemptions = self.scheduler.preemptions
        stats.capped_turns = self.scheduler.capped_turns
        stats.recomputed_tokens = self.cache.recomputed_tokens
        stats.lost_snapshots = sum(memory.lost_snapshots for memory in self.cache.memories)
        return stats

    def _new_request(self, spec: Add | Pool) -> Request:
        info = self.info
        order = (spec.priority if self._heeds_priority else 0, next(self._arrivals))
        if isinstance(spec, Pool):
            return PoolingRequest(spec, order, info.pooler.layers if info.pooler else (), info.is_causal)
        params = spec.params
        seed = self._seeds[spec.scope.tenant].getrandbits(64) if params.seed in (None, -1) else params.seed
        assert seed is not None and params.max_tokens is not None
        max_length = min(len(spec.prompt) + params.max_tokens, self.max_model_len)
        return GenerationRequest(spec, order, seed, max_length, info.vocabulary_size or math.inf)

    def _schedule(self, request: Request) -> None:
        if self.idle:
            self._busy_since = self._clock()
        self.scheduler.add(request)

    def _refuse(self, refusals: list[Refused]) -> list[Refused]:
        for refusal in refusals:
            self.abort(Abort(refusal.request))
        return refusals

    def _run(self, batch: Batch) -> Answers | None:
        """None if the back end rejects the batch."""
        try:
            return Answers(self._backend, batch.copies, batch.chunks.values())
        except _BAD_ARGUMENT:
            logger.exception("The back end rejected a batch of %d sequences; trying each alone", len(batch.chunks))
            self._stats.rejected_steps += 1
            return None

    def _run_apart(self, batch: Batch) -> list[Update]:
        """A sequence whose chunk is rejected again fails. No guess may be the cause of that."""
        batch.drop_drafts()
        updates = []
        copies = batch.copies  # until a step has made them
        copied = {copy.target for copy in copies if not copy.of_window}
        for sequence, chunk in batch.chunks.items():
            try:
                answers = Answers(self._backend, copies, [chunk])
            except _BAD_ARGUMENT:
                logger.exception("The back end rejected a request")
                if copies and copied.intersection(chunk.pages):
                    self.cache.forget_copy(sequence.table)
                updates.append(sequence.fail("the model cannot run this request: the server's log has the details"))
                self._retire(sequence)
            else:
                copies = []
                updates += self._accept({sequence: chunk}, answers)
        return updates

    def _accept(self, chunks: dict[Sequence, Chunk], answers: Answers) -> list[Update]:
        updates = []
        for sequence, chunk in chunks.items():
            update = sequence.accept(chunk, answers)
            sure_end = chunk.start + len(chunk.tokens) - chunk.drafted
            self.cache.commit(sequence.table, sequence.tokens, sure_end + sequence.accepted)
            if update is not None:
                updates.append(update)
                if update.cached_tokens is not None:
                    self.admission.mark_answered(sequence.request)
            if sequence.is_finished:
                self._retire(sequence)
        return updates

    def _retire(self, sequence: Sequence) -> None:
        request = sequence.request
        self.scheduler.remove(sequence)
        self._forget_if_ended(request)
        if request.number in self._pins.computing:
            self._pins.keep(request.number)

    def _forget_if_ended(self, request: Request) -> None:
        if request.number not in self.scheduler.sequences:
            del self._requests[request.number]
            self.admission.mark_ended(request)

    def _compute(self, spec: Add | Pool) -> None:
        self.add(spec)
        while not self.idle:
            self.step()
