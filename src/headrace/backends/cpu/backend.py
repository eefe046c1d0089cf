"""Loads a model for the native kernels, and runs its steps."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import ParamSpec, TypeVar

from headrace.backends.adapter_room import adapter_bytes, check_adapters
from headrace.backends.costs import relative_costs, sparsity
from headrace.backends.cpu import kernels
from headrace.backends.cpu.adapters import Adapters
from headrace.backends.cpu.balance import balance_channels
from headrace.backends.cpu.caches import Caches
from headrace.backends.cpu.embedding import packed_matrices
from headrace.backends.cpu.exact import sensitive_matrices
from headrace.backends.cpu.head import LOGIT_ROWS
from headrace.backends.cpu.heavy_units import split_heavy_units
from headrace.backends.cpu.native_draws import from_native, to_native
from headrace.backends.cpu.program import ModelProgram
from headrace.backends.cpu.resources import usable_cores
from headrace.backends.cpu.short_inputs import ShortInputs
from headrace.backends.cpu.weights import Weights
from headrace.backends.interface import BackendInfo, Chunk, Draw, Drawn, InstructionSets, PageCopy, Progress
from headrace.config import EngineConfig
from headrace.models.adapters.adapter import Adapter
from headrace.models.blocks import Model, Vector
from headrace.models.load import load_configured

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_STEP_TOKENS = 256  # activations of this many tokens stay in cache, and more would be no faster
EXPERT_STEP_TOKENS = 64  # what a full step should bring to each expert, to make up for reading its weights
MOST_STEP_TOKENS = 1024  # by default; bounds the memory of a step's activations


class CpuBackend:
    def __init__(self, config: EngineConfig, model_path: str, tokenizer_size: int, progress: Progress) -> None:
        instruction_set = kernels.select()
        threads = config.threads or usable_cores()
        model = load_configured(Path(model_path), config)
        step_tokens = _step_tokens(config, model)
        weights = Weights(packed_matrices(model), config.keeps_floats, exact=sensitive_matrices(model))
        self._caches = Caches(model, config, weights.bytes + adapter_bytes(config, model), step_tokens)
        weights.load(threads, progress)
        self.pool = kernels.ThreadPool(threads)
        balance_channels(model, weights, self._caches, self.pool)
        splits = split_heavy_units(model, weights)

        self._adapters = Adapters(model, splits, config.max_loras) if config.enable_lora else None
        self._open_adapter = partial(Adapter, model=model, max_rank=config.max_lora_rank)
        self.program = ModelProgram(model, splits, weights, self._caches, step_tokens, self._adapters)
        self._short_inputs = ShortInputs.of(model, weights, self._caches, self.pool, threads, step_tokens)
        self._vocabulary = min(tokenizer_size, model.vocabulary_size)
        if model.head:
            self._vocabulary = min(self._vocabulary, model.head.weight.shape[0])
        self._hidden_rows = range(0)  # which of the last step's kept rows `hidden_states` gives
        self._seconds: dict[str, float] = defaultdict(float)
        self._jobs: dict[str, list[kernels.Job]] = {}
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
            min_step_work=min(BackendInfo.min_step_work * sparsity(model), max(step_tokens, BackendInfo.min_step_work)),
            window=self._caches.window,
            window_page_count=self._caches.pools.window_pages,
            state_count=self._caches.pools.states,
            max_draft=self._caches.max_draft,
            is_causal=model.is_causal,
            generates=model.head is not None,
            pooler=model.pooler,
            adapter_places=config.adapter_places,
            instruction_sets=InstructionSets(instruction_set, kernels.supported_instruction_sets()[0]),
        )

    def step(self, copies: Sequence[PageCopy], chunks: Sequence[Chunk]) -> list[Drawn]:
        # A state is updated in place, so whatever can be refused is refused before anything is written.
        draws = [draw for chunk in chunks for draw in chunk.draws]
        native_draws = [to_native(draw, self._vocabulary) for draw in draws]
        kernels.check_draws(self._vocabulary, native_draws)
        check_adapters(chunks, self.info.adapter_places)
        if self._short_inputs:
            chunks = self._short_inputs.run(chunks)
        batch = self.program.batch_of(chunks)
        self._timed("prepare_caches", self._caches.prepare, self.pool, copies, chunks, batch)

        self.program.run(self.pool, batch)
        self._hidden_rows = range(len(draws), len(draws) + sum(chunk.hidden_rows for chunk in chunks))
        drawn: list[Drawn] = []
        for first in range(0, len(draws), LOGIT_ROWS):
            rows = slice(first, first + LOGIT_ROWS)
            drawn += self._draw(first, draws[rows], native_draws[rows])
        return drawn

    def hidden_states(self) -> Vector:
        states = self.program.hidden_states(self.pool, self._hidden_rows.start, len(self._hidden_rows))
        return self._short_inputs.among(states) if self._short_inputs else states

    def load_adapter(self, place: int, path: str) -> None:
        assert self._adapters
        self._adapters.load(place, self._open_adapter(Path(path)))

    def seconds_by_op(self) -> dict[str, float]:
        """The time spent in native code so far."""
        return self.program.seconds_by_op() | self._seconds

    def jobs_by_op(self) -> dict[str, list[kernels.Job]]:
        """What each operation gave the threads when it last ran, if the pool was tracing."""
        return self.program.jobs_by_op() | self._jobs

    def _draw(self, first: int, draws: list[Draw], native_draws: list[kernels.Draw]) -> Iterable[Drawn]:
        """From the kept rows that begin at `first`."""
        head = self.program.head
        count = len(draws)
        if head.can_skip_logits(count) and kernels.are_plain_greedy(native_draws):
            return map(Drawn, self._timed("logits", head.best_tokens, self.pool, first, count, self._vocabulary))
        logits = self._timed("logits", head.logits, self.pool, first, count)
        results = self._timed("sample", kernels.sample, self.pool, logits, self._vocabulary, native_draws)
        return map(from_native, draws, results)

    def _timed(self, name: str, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        began = time.perf_counter()
        result = call(*args, **kwargs)
        self._seconds[name] += time.perf_counter() - began
        self._jobs[name] = self.pool.take_trace()
        return result


def _step_tokens(config: EngineConfig, model: Model) -> int:
    for_experts = min(round(EXPERT_STEP_TOKENS * sparsity(model)), MOST_STEP_TOKENS)
    tokens = config.max_num_batched_tokens or max(DEFAULT_STEP_TOKENS, for_experts, config.max_num_seqs)
    if model.is_causal:
        return tokens
    longest_input = min(config.max_model_len or model.context_length, model.context_length)
    return max(tokens, longest_input)  # an encoder's input cannot be cut into chunks
