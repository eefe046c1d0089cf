"""Loads a model for the native kernels, and runs its steps."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ParamSpec, TypeVar

from headrace.backends.costs import relative_costs
from headrace.backends.cpu import kernels
from headrace.backends.cpu.caches import Caches
from headrace.backends.cpu.heavy_units import split_heavy_units
from headrace.backends.cpu.native_draws import from_native, to_native
from headrace.backends.cpu.program import LOGIT_ROWS, ModelProgram
from headrace.backends.cpu.resources import usable_cores
from headrace.backends.cpu.weights import Weights
from headrace.backends.interface import BackendInfo, Chunk, Drawn, PageCopy, Progress
from headrace.config import EngineConfig
from headrace.models.load import load_model

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_STEP_TOKENS = 256  # activations of this many tokens stay in cache, and more would be no faster


class CpuBackend:
    def __init__(self, config: EngineConfig, model_path: str, tokenizer_size: int, progress: Progress) -> None:
        instruction_set = kernels.select()
        threads = config.threads or usable_cores()
        step_tokens = config.max_num_batched_tokens or max(DEFAULT_STEP_TOKENS, config.max_num_seqs)
        model = load_model(Path(model_path), config.load_format)
        weights = Weights(model.matrices, config.keeps_floats)
        self._caches = Caches(config, model, weights.bytes, step_tokens)
        weights.load(threads, progress)
        heavy_parts = split_heavy_units(model, weights)

        self.pool = kernels.ThreadPool(threads)
        self.program = ModelProgram(model, heavy_parts, weights, self._caches, step_tokens)
        self._vocabulary = min(tokenizer_size, model.vocabulary_size, model.head.weight.shape[0])
        self._seconds: dict[str, float] = defaultdict(float)
        attention_cost, draw_cost = relative_costs(model)
        self.info = BackendInfo(
            description=f"weights {weights.description}; {instruction_set}; threads: {threads}",
            context_length=model.context_length,
            page_size=kernels.PAGE_SIZE,
            page_count=self._caches.pools.pages,
            max_step_tokens=step_tokens,
            attention_cost=attention_cost,
            draw_cost=draw_cost,
            vocabulary_size=self._vocabulary,
            window=self._caches.window,
            window_page_count=self._caches.pools.window_pages,
            state_count=self._caches.pools.states,
            max_draft=self._caches.max_draft,
        )

    def step(self, copies: Sequence[PageCopy], chunks: Sequence[Chunk]) -> list[Drawn]:
        self._timed("page_faults", self._caches.touch, self.pool, copies, chunks)
        self._timed("copy_pages", self._caches.copy_pages, self.pool, copies)
        self.program.run(self.pool, chunks)
        draws = [draw for chunk in chunks for draw in chunk.draws]
        drawn: list[Drawn] = []
        for first in range(0, len(draws), LOGIT_ROWS):
            some = draws[first : first + LOGIT_ROWS]
            logits = self._timed("logits", self.program.logits, self.pool, first, len(some))
            native = [to_native(draw, self._vocabulary) for draw in some]
            results = self._timed("sample", kernels.sample, self.pool, logits, self._vocabulary, native)
            drawn += map(from_native, some, results)
        return drawn

    def seconds_by_op(self) -> dict[str, float]:
        """The time spent in native code so far."""
        return self.program.seconds_by_op() | self._seconds

    def _timed(self, name: str, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        began = time.perf_counter()
        result = call(*args, **kwargs)
        self._seconds[name] += time.perf_counter() - began
        return result
