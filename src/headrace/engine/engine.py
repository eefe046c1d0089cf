"""Requests in, steps out. Knows nothing of processes or sockets."""

import logging
import math
import random
import time
from collections.abc import Callable, Iterable
from itertools import count, islice

from headrace.backends.interface import Backend, Drawn
from headrace.config import EngineConfig
from headrace.engine.admission import Admission
from headrace.engine.grammars.matcher import Matcher
from headrace.engine.messages import Abort, Add, Refused, Stats, Update
from headrace.engine.pacer import Pacer
from headrace.engine.prefix_cache import PrefixCache
from headrace.engine.request import Request
from headrace.engine.scheduler import Batch, Scheduler
from headrace.engine.sequence import Sequence
from headrace.errors import ConfigError
from headrace.sampling import SamplingParams
from headrace.tenants import CacheScope

logger = logging.getLogger(__name__)

_STEPS_IN_TTFT = 10  # at least, if prompts alone decide a step's length
_TRIAL_TOKENS = 256
_BAD_ARGUMENT = (ValueError, IndexError, TypeError, OverflowError)


class Engine:
    def __init__(
        self,
        config: EngineConfig,
        backend: Backend,
        pinned: Iterable[list[int]] = (),
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._info = info = backend.info
        self.cache = PrefixCache(info.page_count, info.page_size, config.enable_prefix_caching)
        self._backend = backend
        self._clock = clock
        self._busy_since = clock()
        self._in_order = config.max_ttft is not None
        self._pacer = Pacer(info, (config.max_ttft or math.inf) / _STEPS_IN_TTFT)
        self.scheduler = Scheduler(self.cache, self._pacer, config.max_num_seqs, info.max_step_tokens, self._in_order)
        self.admission = Admission(config, info, self.cache, self.scheduler, self._pacer, clock)
        self._choices: dict[int, dict[int, Sequence]] = {}  # the unfinished ones, by request
        self._arrivals = count()
        self._seeds = random.Random(config.seed)
        self._stats = Stats(total_pages=info.page_count)
        for tokens in pinned:
            self._pin(tokens)
        self.max_model_len = self._max_model_len(config.max_model_len)
        if config.max_ttft:  # the first forecast needs a speed
            self._compute([0] * min(_TRIAL_TOKENS, self.max_model_len // 2 or 1), max_tokens=4, salt="\0trial")

    @property
    def idle(self) -> bool:
        return not self._choices

    def add(self, spec: Add, grammar: Matcher | None = None) -> Refused | None:
        params = spec.params
        seed = self._seeds.getrandbits(64) if params.seed in (None, -1) else params.seed
        assert seed is not None and params.max_tokens is not None
        max_length = min(len(spec.prompt) + params.max_tokens, self.max_model_len)
        request = Request(spec, seed, max_length, self._info.vocabulary_size or math.inf)
        priority = 0 if self._in_order else spec.priority
        choices = [
            Sequence(request, choice, (priority, next(self._arrivals)), grammar and grammar.copy())
            for choice in range(params.n)
        ]
        if refusal := self.admission.judge(spec, choices):
            return refusal
        if self.idle:
            self._busy_since = self._clock()
        self._choices[spec.request] = dict(enumerate(choices))
        for sequence in choices:
            self.scheduler.add(sequence)
        return None

    def abort(self, abort: Abort) -> None:
        for choice, sequence in list(self._choices.get(abort.request, {}).items()):
            if abort.choice in (None, choice):
                self._retire(sequence)

    def step(self) -> list[Update]:
        """Compute one batch. The engine must not be idle."""
        began = self._clock()
        batch = self.scheduler.schedule()
        scheduled = self._clock()
        try:
            answers, updates = self._backend.step(batch.copies, list(batch.chunks.values())), list[Update]()
        except _BAD_ARGUMENT:
            answers, updates = self._step_apart(batch)
        backend_seconds = self._clock() - scheduled
        self._pacer.record(batch.work, backend_seconds)

        drawn = iter(answers)
        for sequence, chunk in batch.chunks.items():
            update = sequence.accept(list(islice(drawn, len(chunk.draws))))
            self.cache.commit(sequence.table, sequence.tokens, chunk.start + len(chunk.tokens))
            if update is not None:
                updates.append(update)
                if update.cached_tokens is not None:
                    self.admission.backlog.discard(update.request)
                if update.finish_reason is not None:
                    self._retire(sequence)

        ended = self._clock()
        self.admission.speed.record(batch.work, ended - self._busy_since)
        self._busy_since = ended
        stats = self._stats
        stats.steps += 1
        stats.computed_tokens += batch.tokens
        stats.backend_seconds += backend_seconds
        stats.engine_seconds += ended - began - backend_seconds
        return updates

    def stats(self) -> Stats:
        stats = self._stats
        stats.running, stats.waiting = len(self.scheduler.running), len(self.scheduler.waiting)
        stats.used_pages = self.cache.capacity - self.cache.available
        stats.preemptions = self.scheduler.preemptions
        return stats

    def _step_apart(self, batch: Batch) -> tuple[list[Drawn], list[Update]]:
        """Find out whose chunk the back end rejected. Those that were computed stay in the batch."""
        answers, failures, copied = [], [], {copy.target for copy in batch.copies}
        for sequence, chunk in list(batch.chunks.items()):
            if copied.intersection(chunk.pages):  # the source may be overwritten by now
                self.cache.rewind(sequence.table)
                del batch.chunks[sequence]
                continue
            try:
                answers += self._backend.step([], [chunk])
            except _BAD_ARGUMENT:
                logger.exception("The back end rejected a request")
                failures.append(sequence.fail("the model cannot run this request: the server's log has the details"))
                self._retire(sequence)
                del batch.chunks[sequence]
        return answers, failures

    def _retire(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self.admission.learn(sequence)
        request = sequence.request.spec.request
        del self._choices[request][sequence.choice]
        if not self._choices[request]:
            del self._choices[request]
            self.admission.backlog.discard(request)

    def _compute(self, tokens: list[int], max_tokens: int = 1, salt: str = "") -> None:
        self.add(Add(-1, tokens, SamplingParams(max_tokens=max_tokens, seed=0), [], CacheScope(salt=salt)))
        while not self.idle:
            self.step()

    def _pin(self, tokens: list[int]) -> None:
        if max(tokens) >= (self._info.vocabulary_size or math.inf):
            raise ConfigError(f"a pinned prompt holds token {max(tokens)}, which the tokenizer has and the model lacks")
        self.max_model_len = self._max_model_len(None)
        if len(tokens) < self.max_model_len:
            self._compute(tokens)
            self.cache.pin(tokens)
        if len(tokens) >= self._max_model_len(None):
            raise ConfigError(f"a pinned prompt of {len(tokens)} tokens leaves no room in the context or the KV cache")

    def _max_model_len(self, wanted: int | None) -> int:
        """The longest sequence to accept. It must fit alone, or preemption could not make room for it."""
        positions, capacity = self._info.context_length, self.cache.capacity * self._info.page_size
        if wanted is None:
            return min(positions, capacity)
        if wanted > positions:
            raise ConfigError(f"max_model_len is {wanted}, but the model has only {positions} positions")
        if wanted > capacity:
            raise ConfigError(
                f"max_model_len is {wanted}, but the KV cache holds only {capacity} tokens: "
                "lower it, or raise kv_cache_memory_bytes"
            )
        return wanted
