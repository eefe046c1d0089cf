"""Requests in, steps out. Knows nothing of processes or sockets."""

import random
import time
from itertools import count, islice

from headrace.backends.interface import Backend, BackendInfo
from headrace.config import EngineConfig
from headrace.engine.messages import Abort, Add, Stats, Update
from headrace.engine.pacer import Pacer
from headrace.engine.prefix_cache import PrefixCache
from headrace.engine.scheduler import Scheduler
from headrace.engine.sequence import Request, Sequence
from headrace.errors import ConfigError


class Engine:
    def __init__(self, config: EngineConfig, backend: Backend) -> None:
        info = backend.info
        self.max_model_len = _max_model_len(config.max_model_len, info)
        self.cache = PrefixCache(info.page_count, info.page_size, config.enable_prefix_caching)
        self._backend = backend
        self._pacer = Pacer(info)
        self.scheduler = Scheduler(self.cache, self._pacer, config.max_num_seqs, info.max_step_tokens)
        self._choices: dict[int, dict[int, Sequence]] = {}  # the unfinished ones, by request
        self._arrivals = count()
        self._seeds = random.Random(config.seed)
        self._stats = Stats(total_pages=info.page_count)

    @property
    def idle(self) -> bool:
        return not self._choices

    def add(self, spec: Add) -> None:
        params = spec.params
        seed = self._seeds.getrandbits(64) if params.seed in (None, -1) else params.seed
        assert seed is not None and params.max_tokens is not None
        request = Request(spec, seed, min(len(spec.prompt) + params.max_tokens, self.max_model_len))
        choices = self._choices[spec.request] = {}
        for choice in range(params.n):
            choices[choice] = Sequence(request, choice, next(self._arrivals))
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
        stats.used_pages = self.cache.page_count - self.cache.available
        stats.preemptions = self.scheduler.preemptions
        return stats

    def _retire(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        request = sequence.request.spec.request
        del self._choices[request][sequence.choice]
        if not self._choices[request]:
            del self._choices[request]


def _max_model_len(wanted: int | None, info: BackendInfo) -> int:
    """The longest sequence to accept. One of that length must fit alone, or preemption could not make room for it."""
    capacity = info.page_count * info.page_size
    if wanted is None:
        return min(info.context_length, capacity)
    if wanted > info.context_length:
        raise ConfigError(f"max_model_len is {wanted}, but the model has only {info.context_length} positions")
    if wanted > capacity:
        raise ConfigError(
            f"max_model_len is {wanted}, but the KV cache holds only {capacity} tokens: "
            "lower it, or raise kv_cache_memory_bytes"
        )
    return wanted
