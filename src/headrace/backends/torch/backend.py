"""Loads one rank's share of a model onto its device, and runs its steps."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, distributed

from headrace.backends.adapter_room import check_adapters
from headrace.backends.costs import relative_costs, sparsity
from headrace.backends.cpu.memory_plan import plan_pools
from headrace.backends.cpu.resources import free_memory
from headrace.backends.interface import BackendInfo, Chunk, Draw, Drawn, PageCopy, Progress
from headrace.backends.memory import Demand, Pools
from headrace.backends.torch.device import choose_dtype, claim_device, gpu_memory
from headrace.backends.torch.draw_checks import DrawChecks
from headrace.backends.torch.memory_plan import rehearsal
from headrace.backends.torch.runner import Runner
from headrace.backends.torch.sampler import Sample
from headrace.backends.torch.sharding import Rank
from headrace.backends.torch.step_checks import blaming_arguments
from headrace.backends.torch.tiles import PAGE_SIZE, pages_for
from headrace.backends.torch.token_counts import TokenCounts
from headrace.backends.torch.transformer import Transformer
from headrace.config import EngineConfig
from headrace.errors import ConfigError
from headrace.models.adapters.adapter import Adapter
from headrace.models.blocks import Model, Vector
from headrace.models.load import load_configured

DEFAULT_STEP_TOKENS = 2048
MIN_STEP_WORK = 128.0  # from data sheets: a GPU multiplies at least so many rows while it reads 16-bit weights
MAX_DRAFT = 7
LOGIT_ROWS = 256  # computed at a time; the output layer is read again for each such group
SAMPLE_ROWS = 64  # sampled at a time; a row can take several megabytes while it is sorted
UNPROVEN = "this back end has not yet run on a GPU"


def load_alone(config: EngineConfig, model_path: str, tokenizer_size: int, progress: Progress) -> "TorchBackend":
    device = claim_device(config, Rank())
    model = load_configured(Path(model_path), config)
    return TorchBackend(config, model, tokenizer_size, progress, device, Rank())


def _max_draft(config: EngineConfig, model: Model) -> int:
    """Drafts take room in every recurrent state, so such a model allows them only where speculation is asked for."""
    speculates = config.speculative_config is not None if config.speculation is None else config.speculation
    return MAX_DRAFT if model.is_causal and (speculates or not model.recurrents) else 0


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
        self._vocabulary = min(tokenizer_size, model.vocabulary_size)
        self._max_length = min(config.max_model_len or model.context_length, model.context_length)
        self._max_draft = _max_draft(config, model)
        self._draw_checks = DrawChecks(self._vocabulary)
        self._counts = TokenCounts()
        self._adapter_places = config.adapter_places
        self._open_adapter = partial(Adapter, model=model, max_rank=config.max_lora_rank)
        self._hidden_states = torch.empty((0, model.hidden_size))
        self.step_bytes = 0  # the peak of the largest step; measured only on a GPU
        step_tokens = config.max_num_batched_tokens or max(DEFAULT_STEP_TOKENS, config.max_num_seqs)
        if not model.is_causal:  # an input cannot be cut
            step_tokens = max(step_tokens, self._max_length)
        try:
            counts = self._load(config, model, step_tokens, progress)
        except torch.OutOfMemoryError as error:
            raise ConfigError(
                f"{config.model} does not fit: raise tensor_parallel_size, or lower max_num_batched_tokens. "
                + " ".join(str(error).split())
            ) from None
        attention_cost, draw_cost = relative_costs(model)
        dense_step_work = MIN_STEP_WORK if device.type == "cuda" else BackendInfo.min_step_work
        self.info = BackendInfo(
            description=self._describe(),
            context_length=model.context_length,
            page_size=PAGE_SIZE,
            page_count=counts.pages,
            max_step_tokens=step_tokens,
            attention_cost=attention_cost,
            draw_cost=draw_cost,
            vocabulary_size=self._vocabulary,
            on_gpu=device.type == "cuda",
            min_step_work=dense_step_work * sparsity(model),
            padded_sizes=self._runner.sizes,
            window=self.transformer.groups.window,
            window_page_count=counts.window_pages,
            state_count=counts.states,
            max_draft=self._max_draft,
            is_causal=model.is_causal,
            generates=model.head is not None,
            pooler=model.pooler,
            adapter_places=config.adapter_places,
        )

    def step(self, copies: Sequence[PageCopy], chunks: Sequence[Chunk]) -> list[Drawn]:
        with blaming_arguments():
            self._draw_checks.check(chunks)
            check_adapters(chunks, self._adapter_places)
        hidden = self._runner.run(copies, chunks)
        draws = [draw for chunk in chunks for draw in chunk.draws]
        try:
            samples = self._sample(hidden[: len(draws)], draws)
        except (ValueError, IndexError, TypeError, OverflowError) as error:  # these would have the step run again
            raise RuntimeError("sampling failed after the step had written its caches") from error
        if len(hidden) > len(draws) and self._rank.number == 0:
            self._hidden_states = hidden[len(draws) :].float().to("cpu", non_blocking=True)
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()  # the step's only wait; with no draws too, as steps are timed
        return [drawn for sample in samples for drawn in sample.read()]

    def hidden_states(self) -> Vector:
        return self._hidden_states.numpy()

    def load_adapter(self, place: int, path: str) -> None:
        assert self.transformer.adapters
        self.transformer.adapters.load(place, self._open_adapter(Path(path)))

    def _logits(self, hidden: Tensor, draws: list[Draw]) -> Iterator[tuple[Tensor, list[Draw]]]:
        """A few rows at a time, as they are asked for. Every rank must run through them all."""
        for first in range(0, len(draws), LOGIT_ROWS):
            logits = self.transformer.logits(hidden[first : first + LOGIT_ROWS])[:, : self._vocabulary]
            for row in range(0, len(logits), SAMPLE_ROWS):
                yield logits[row : row + SAMPLE_ROWS], draws[first + row : first + row + SAMPLE_ROWS]

    def _sample(self, hidden: Tensor, draws: list[Draw]) -> list[Sample]:
        self._counts.begin_step()
        samples = []
        for logits, some_draws in self._logits(hidden, draws):
            if self._rank.number == 0:
                samples.append(Sample(logits, some_draws, self._counts))
        return samples

    def _load(self, config: EngineConfig, model: Model, step_tokens: int, progress: Progress) -> Pools:
        """Returns the size of each pool. What does not fit is refused before any weight is read."""
        dtype = choose_dtype(config, model, self._device)
        length = self._max_length
        room = (length, self._max_draft, config.adapter_places, config.max_lora_rank)
        outline = Transformer(model, self._rank, dtype, torch.device("meta"), *room)
        weight_bytes = outline.weights.bytes + (outline.adapters.bytes if outline.adapters else 0)
        demand = Demand(outline.sizes, PAGE_SIZE, outline.groups.window, step_tokens, config.max_num_seqs)
        del outline
        gpu = gpu_memory(self._device)
        if gpu:
            counts = gpu.pools(config, weight_bytes, 0, demand, length)
        else:
            counts = plan_pools(config, weight_bytes, demand, length, free_memory() // self._rank.ranks)

        self.transformer = Transformer(model, self._rank, dtype, self._device, *room)
        if gpu:
            # The weights are allocated but unread: a step takes the same memory whatever they hold.
            one_of_each = Pools(*(min(count, 1) for count in counts))
            self._runner = Runner(self.transformer, one_of_each, step_tokens, pages_for(length))
            chunks = rehearsal(step_tokens, length, config.max_logprobs, draws=model.head is not None)
            chunks[0].adapter = 0 if config.enable_lora else None
            self.step([], chunks)
            # PyTorch keeps what it has taken, so what is free shows the peak, with what NCCL, cuBLAS and graphs hold.
            self.step_bytes = max(gpu.free - torch.cuda.mem_get_info(self._device)[0] - weight_bytes, 0)
            counts = gpu.pools(config, weight_bytes, self.step_bytes, demand, length)
            del self._runner

        if config.load_format == "dummy":
            self.transformer.weights.randomize(seed=self._rank.number)
        else:
            self.transformer.weights.load(progress)
        if gpu:
            torch.cuda.empty_cache()
        counts = self._least_over_ranks(counts)
        self._runner = Runner(self.transformer, counts, step_tokens, pages_for(length))
        return counts

    def _least_over_ranks(self, counts: Pools) -> Pools:
        if self._rank.ranks == 1:
            return counts
        least = torch.tensor(counts, device=self._device)
        distributed.all_reduce(least, distributed.ReduceOp.MIN)
        return Pools(*least.tolist())

    def _describe(self) -> str:
        place = torch.cuda.get_device_name() if self._device.type == "cuda" else "the CPU"
        each = f" on each of {self._rank.ranks} ranks" if self._rank.ranks > 1 else ""
        return f"weights {self.transformer.weights.describe()}{each}; PyTorch on {place} ({UNPROVEN})"
