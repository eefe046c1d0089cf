"""The places and the memory that are set aside for adapters."""

from collections.abc import Iterable

from headrace.backends.interface import Chunk
from headrace.config import EngineConfig
from headrace.models.adapters.adapter import adaptable_linears
from headrace.models.blocks import Model

_PADDING = 16  # no back end pads a rank to more than a multiple of this


def adapter_bytes(config: EngineConfig, model: Model, value_bytes: int = 2) -> int:
    """With every place taken by an adapter of the largest rank, on every linear layer."""
    if not config.enable_lora:
        return 0
    rank = config.max_lora_rank + -config.max_lora_rank % _PADDING
    sides = sum(sum(linear.weight.shape) for linear in adaptable_linears(model))
    return config.max_loras * rank * sides * value_bytes


def check_adapters(chunks: Iterable[Chunk], places: int) -> None:
    for chunk in chunks:
        if chunk.adapter is not None and chunk.adapter not in range(places):
            raise ValueError("a chunk's adapter is in a place that does not exist")
