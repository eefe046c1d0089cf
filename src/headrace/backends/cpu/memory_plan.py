"""Decides, before anything is loaded, whether a model fits and how large its KV cache is."""

from headrace.config import EngineConfig
from headrace.errors import ConfigError

DEFAULT_KV_BYTES = 4 << 30
WORKING_BYTES = 256 << 20  # activations, logits, and the rows that are being loaded


def plan_kv_pages(config: EngineConfig, weight_bytes: int, page_bytes: int, sequence_pages: int, free: int) -> int:
    """By default 4 GiB, or one longest sequence if that is more, within half of what the weights leave free."""
    spare = free - weight_bytes - WORKING_BYTES
    if spare < 2 * page_bytes:
        needed = weight_bytes + WORKING_BYTES + 2 * page_bytes
        remedy = "drop --quantization none and --dtype, " if config.keeps_floats else ""
        raise ConfigError(
            f"{config.model} needs {size_text(needed)} of memory, but {size_text(free)} is free: "
            f"{remedy}use a 4-bit or a smaller checkpoint, or raise the memory limit"
        )
    wanted = config.kv_cache_memory_bytes
    if wanted is None:
        pages = min(max(DEFAULT_KV_BYTES // page_bytes, sequence_pages), spare // 2 // page_bytes)
        if config.max_model_len:  # a length that was asked for may take more than half
            pages = max(pages, min(sequence_pages, spare // page_bytes))
        return pages
    if wanted > spare:
        raise ConfigError(
            f"kv_cache_memory_bytes is {size_text(wanted)}, but only {size_text(spare)} is free beside the weights"
        )
    if wanted < page_bytes:
        raise ConfigError(f"kv_cache_memory_bytes is {wanted}, but one page of this model takes {page_bytes}")
    return wanted // page_bytes


def size_text(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
