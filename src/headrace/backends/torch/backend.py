"""Loads one rank's share of a model onto its device, and runs its steps."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, distributed

from headrace.backends.costs import relative_costs
from headrace.backends.cpu.memory_plan import plan_pools
from headrace.backends.cpu.resources import free_memory
from headrace.backends.interface import BackendInfo, Chunk, Draw, Drawn, PageCopy, Progress
from headrace.backends.memory import Demand, Pools
from headrace.backends.torch.batch import PAGE_SIZE, pages_for
from headrace.backends.torch.device import choose_dtype, claim_device, gpu_memory
from headrace.backends.torch.memory_plan import worst_step
from headrace.backends.torch.runner import Runner
from headrace.backends.torch.sampler import Sample
from headrace.backends.torch.sharding import Rank
from headrace.backends.torch.step_checks import RejectedStepError, blaming_arguments
from headrace.backends.torch.token_counts import TokenCounts
from headrace.backends.torch.transformer import Transformer
from headrace.config import EngineConfig
from headrace.errors import ConfigError
from headrace.models.blocks import Model
from headrace.models.load import load_configured

DEFAULT_STEP_TOKENS = 2048
MIN_STEP_WORK = 128.0  # from data sheets: a GPU multiplies at least so many rows while it reads 16-bit weights
LOGIT_ROWS = 256  # computed at a time; the output layer is read again for each such group
SAMPLE_ROWS = 64  # sampled at a time; a row can take several megabytes while it is sorted
UNPROVEN = "this back end has not yet run on a GPU"


def load_alone(config: EngineConfig, model_path: str, tokenizer_size: int, progress: Progress) -> "TorchBackend":
    device = claim_device(config, Rank())
    model = load_configured(Path(model_path), config)
    return TorchBackend(config, model, tokenizer_size, progress, device, Rank())


def _sizes(model: Model, rank: Rank, dtype: torch.dtype) -> tuple[int, int]:
    """The bytes of a rank's weights and of one of its KV pages, found without taking any memory."""
    outline = Transformer(model, rank, dtype, torch.device("meta"))
    return outline.weights.bytes, outline.page_bytes


class TorchBackend:
    """With several ranks, each must be given the same steps, and only rank 0 answers the draws."""

    def __init__(
        self,
        config: EngineConfig,
        model: Model,
        tokenizer_size: int,
        progress: Progress,
        device: torch.device,
        rank: Rank,
    ) -> None:
        self._device = device
        self._rank = rank
        self._vocabulary = min(tokenizer_size, model.vocabulary_size, model.head.weight.shape[0])
        self.step_bytes = 0  # the peak of the largest step; measured only on a GPU
        self._counts = TokenCounts(self._vocabulary)
        step_tokens = config.max_num_batched_tokens or max(DEFAULT_STEP_TOKENS, config.max_num_seqs)
        try:
            page_count = self._load(config, model, step_tokens, progress)
        except torch.OutOfMemoryError as error:
            raise ConfigError(
                f"{config.model} does not fit: raise tensor_parallel_size, or lower max_num_batched_tokens. "
                + " ".join(str(error).split())
            ) from None
        attention_cost, draw_cost = relative_costs(model)
        self.info = BackendInfo(
            description=self._describe(),
            context_length=model.context_length,
            page_size=PAGE_SIZE,
            page_count=page_count,
            max_step_tokens=step_tokens,
            attention_cost=attention_cost,
            draw_cost=draw_cost,
            vocabulary_size=self._vocabulary,
            on_gpu=device.type == "cuda",
            min_step_work=MIN_STEP_WORK if device.type == "cuda" else BackendInfo.min_step_work,
            padded_sizes=self._runner.sizes,
        )

    def step(self, copies: Sequence[PageCopy], chunks: Sequence[Chunk]) -> list[Drawn]:
        hidden = self._runner.run(copies, chunks)
        draws = [draw for chunk in chunks for draw in chunk.draws]
        groups = self._logits(hidden, draws)
        try:
            samples = self._sample(groups) if self._rank.number == 0 else []
        except RejectedStepError:
            self._finish(groups)
            raise
        self._finish(groups)
        return [drawn for sample in samples for drawn in sample.read()]

    def _logits(self, hidden: Tensor, draws: list[Draw]) -> Iterator[tuple[Tensor, list[Draw]]]:
        """A few rows at a time, as they are asked for. Every rank must run through them all."""
        for first in range(0, len(draws), LOGIT_ROWS):
            logits = self.transformer.logits(hidden[first : first + LOGIT_ROWS])[:, : self._vocabulary]
            for row in range(0, len(logits), SAMPLE_ROWS):
                yield logits[row : row + SAMPLE_ROWS], draws[first + row : first + row + SAMPLE_ROWS]

    def _sample(self, groups: Iterator[tuple[Tensor, list[Draw]]]) -> list[Sample]:
        self._counts.begin_step()
        samples = []
        for logits, draws in groups:
            with blaming_arguments():
                samples.append(Sample(logits, draws, self._counts))
        return samples

    def _finish(self, groups: Iterator[object]) -> None:
        for _ in groups:  # the other ranks wait for our share of each
            pass
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()  # the step's only wait; with no draws too, as steps are timed

    def _load(self, config: EngineConfig, model: Model, step_tokens: int, progress: Progress) -> int:
        """Returns the number of KV pages. What does not fit is refused before any weight is read."""
        dtype = choose_dtype(config, model, self._device)
        weight_bytes, page_bytes = _sizes(model, self._rank, dtype)
        sequence_pages = pages_for(min(config.max_model_len or model.context_length, model.context_length))
        gpu = gpu_memory(self._device)
        if gpu:
            page_count = gpu.kv_pages(config, weight_bytes, 0, page_bytes)
        else:
            free = free_memory() // self._rank.ranks
            demand = Demand(Pools(page_bytes), PAGE_SIZE, None, step_tokens, config.max_num_seqs)
            page_count = plan_pools(config, weight_bytes, demand, sequence_pages * PAGE_SIZE, free).pages

        self.transformer = Transformer(model, self._rank, dtype, self._device)
        if gpu:
            # The weights are allocated but unread: a step takes the same memory whatever they hold.
            self._runner = Runner(self.transformer, 1, step_tokens, sequence_pages)
            self.step([], [worst_step(step_tokens, config.max_logprobs)])
            # PyTorch keeps what it has taken, so what is free shows the peak, with what NCCL, cuBLAS and graphs hold.
            self.step_bytes = max(gpu.free - torch.cuda.mem_get_info(self._device)[0] - weight_bytes, 0)
            page_count = gpu.kv_pages(config, weight_bytes, self.step_bytes, page_bytes)
            del self._runner

        if config.load_format == "dummy":
            self.transformer.weights.randomize(seed=self._rank.number)
        else:
            self.transformer.weights.load(progress)
        if gpu:
            torch.cuda.empty_cache()
        page_count = self._least_over_ranks(page_count)
        self._runner = Runner(self.transformer, page_count, step_tokens, sequence_pages)
        return page_count

    def _least_over_ranks(self, count: int) -> int:
        if self._rank.ranks == 1:
            return count
        least = torch.tensor(count, device=self._device)
        distributed.all_reduce(least, distributed.ReduceOp.MIN)
        return int(least)

    def _describe(self) -> str:
        place = torch.cuda.get_device_name() if self._device.type == "cuda" else "the CPU"
        each = f" on each of {self._rank.ranks} ranks" if self._rank.ranks > 1 else ""
        return f"weights {self.transformer.weights.describe()}{each}; PyTorch on {place} ({UNPROVEN})"
