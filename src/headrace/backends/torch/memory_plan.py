"""Decides whether a model fits in its share of a GPU, and how large its pools are there."""

from dataclasses import dataclass, replace

from headrace.backends.cpu.memory_plan import size_text, split_budget
from headrace.backends.interface import Chunk, Draw, StateMove
from headrace.backends.memory import GPU_MARGIN_BYTES, Demand, Pools
from headrace.backends.torch.tiles import pages_for
from headrace.config import EngineConfig
from headrace.errors import ConfigError
from headrace.sampling import SamplingParams

DEFAULT_UTILIZATION = 0.9


@dataclass(frozen=True)
class GpuMemory:
    """One GPU's, before loading."""

    free: int
    total: int

    def pools(self, config: EngineConfig, weight_bytes: int, step_bytes: int, demand: Demand, max_length: int) -> Pools:
        """What the weights and a step leave. With `step_bytes` at 0, this refuses early what can never fit."""
        budget, source = self._budget(config)
        least = demand.bytes_of_sequence(config.max_model_len or 1)
        wanted = config.kv_cache_memory_bytes
        shortest = demand.bytes_of_sequence(1)
        if wanted is not None and wanted < shortest:
            raise ConfigError(f"kv_cache_memory_bytes is {wanted}, but one page of this model takes {shortest}")
        working = step_bytes + GPU_MARGIN_BYTES
        spare = budget - weight_bytes - working
        kv_bytes = wanted or least
        if spare < kv_bytes:
            raise ConfigError(
                f"{config.model} needs at least {size_text(weight_bytes + working + kv_bytes)} on each GPU "
                f"(weights {size_text(weight_bytes)}, working memory {size_text(working)}, "
                f"KV cache {size_text(kv_bytes)}), but {source} {size_text(budget)} of {size_text(self.total)}: "
                "raise gpu_memory_utilization or tensor_parallel_size, or lower "
                f"{'kv_cache_memory_bytes' if wanted else 'max_model_len'}"
            )
        return split_budget(config, demand, wanted or spare, max_length)

    def _budget(self, config: EngineConfig) -> tuple[int, str]:
        share = config.gpu_memory_utilization or DEFAULT_UTILIZATION
        budget = int(share * self.total)
        if config.gpu_memory_utilization is None:
            if config.kv_cache_memory_bytes or budget > self.free:
                return self.free, "what is free is"
        elif budget > self.free + GPU_MARGIN_BYTES // 2:  # our own context is not free either
            advice = "stop what else is using the GPU"
            if config.speculative_config:
                advice += ". A draft model takes its memory first, beside that share"
            raise ConfigError(
                f"gpu_memory_utilization {share} asks for {size_text(budget)} of {size_text(self.total)}, "
                f"but only {size_text(self.free)} is free: lower it, or {advice}"
            )
        return budget, f"gpu_memory_utilization {share} allows"


def worst_step(tokens: int, logprobs: int) -> Chunk:
    """The step that needs the most memory, with the costliest draw at every token. It uses page 0 and slot 0."""
    params = SamplingParams(top_p=0.5, repetition_penalty=2.0, logit_bias={0: 1.0})
    draws = [
        Draw(params, seed=0, history=[0], position=position, prompt_length=1, logprobs=logprobs, allowed=b"\xff")
        for position in range(1, tokens + 1)
    ]
    pages = [0] * pages_for(tokens)
    return Chunk([0] * tokens, 0, pages, draws, window_pages=pages, states=StateMove(None, 0))


def rehearsal(step_tokens: int, max_length: int, logprobs: int, draws: bool) -> list[Chunk]:
    """The same, in sequences that the model can take. Without `draws`, every hidden state is asked for."""
    chunks = [worst_step(min(max_length, rest), logprobs) for rest in range(step_tokens, 0, -max_length)]
    return chunks if draws else [replace(chunk, draws=[], hidden_rows=len(chunk.tokens)) for chunk in chunks]
