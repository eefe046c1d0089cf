"""Requests in, steps out. Knows nothing of processes or sockets."""

import random
import time
from collections.abc import Iterable
from itertools import count, islice
from typing import TYPE_CHECKING

from headrace.backends.interface import Backend
from headrace.config import EngineConfig
from headrace.engine.messages import Abort, Add, Stats, Update
from headrace.engine.pacer import Pacer
from headrace.engine.prefix_cache import PrefixCache
from headrace.engine.scheduler import Scheduler
from headrace.engine.sequence import Request, Sequence
from headrace.errors import ConfigError
from headrace.sampling import SamplingParams

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Engine:
    def __init__(self, config: EngineConfig, backend: Backend, pinned: Iterable[list[int]] = ()) -> None:
        self._info = info = backend.info
        self.cache = PrefixCache(info.page_count, info.page_size, config.enable_prefix_caching)
        self._backend = backend
        self._pacer = Pacer(info)
        self.scheduler = Scheduler(self.cache, self._pacer, config.max_num_seqs, info.max_step_tokens)
        self._choices: dict[int, dict[int, Sequence]] = {}  # the unfinished ones, by request
        self._arrivals = count()
        self._seeds = random.Random(config.seed)
        self._stats = Stats(total_pages=info.page_count)
        for tokens in pinned:
            self._pin(tokens)
        self.max_model_len = self._max_model_len(config.max_model_len)

    @property
    def idle(self) -> bool:
        return not self._choices

    def add(self, spec: Add, grammar: "LLMatcher | None" = None) -> None:
        params = spec.params
        seed = self._seeds.getrandbits(64) if params.seed in (None, -1) else params.seed
        assert seed is not None and params.max_tokens is not None
        request = Request(spec, seed, min(len(spec.prompt) + params.max_tokens, self.max_model_len))
        choices = self._choices[spec.request] = {}
        for choice in range(params.n):
            choices[choice] = Sequence(request, choice, next(self._arrivals), grammar and grammar.deep_copy())
            self.scheduler.add(choices[choice])

    def abort(self, abort: Abort) -> None:
        for choice, sequence in list(self._choices.get(abort.request, {}).items()):
            if abort.choice in (None, choice):
                self._retire(sequence)

    def step(self) -> list[Update]:
        """Compute one batch. The engine must not be idle."""
        began = time.perf_counter()
        batch = self.scheduler.schedule()
        scheduled = time.perf_counter()
        drawn = iter(self._backend.step(batch.copies, list(batch.chunks.values())))
        backend_seconds = time.perf_counter() - scheduled
        self._pacer.record(batch.work, backend_seconds)

        updates = []
        for sequence, chunk in batch.chunks.items():
            update = sequence.accept(list(islice(drawn, len(chunk.draws))))
            self.cache.commit(sequence.table, sequence.tokens, chunk.start + len(chunk.tokens))
            if update is not None:
                updates.append(update)
                if update.finish_reason is not None:
                    self._retire(sequence)

        stats = self._stats
        stats.steps += 1
        stats.computed_tokens += batch.tokens
        stats.backend_seconds += backend_seconds
        stats.engine_seconds += time.perf_counter() - began - backend_seconds
        return updates

    def stats(self) -> Stats:
        stats = self._stats
        stats.running, stats.waiting = len(self.scheduler.running), len(self.scheduler.waiting)
        stats.used_pages = self.cache.capacity - self.cache.available
        stats.preemptions = self.scheduler.preemptions
        return stats

    def _retire(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        request = sequence.request.spec.request
        del self._choices[request][sequence.choice]
        if not self._choices[request]:
            del self._choices[request]

    def _pin(self, tokens: list[int]) -> None:
        self.max_model_len = self._max_model_len(None)
        if len(tokens) < self.max_model_len:
            self.add(Add(-1, tokens, SamplingParams(max_tokens=1, seed=0), []))
            while not self.idle:
                self.step()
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
