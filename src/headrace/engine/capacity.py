"""The cache that suits a back end, and the longest sequence that it can serve."""

from headrace.backends.interface import BackendInfo
from headrace.engine.partial_memory import PartialMemory
from headrace.engine.prefix_cache import PrefixCache
from headrace.engine.states import States
from headrace.engine.windows import Windows
from headrace.errors import ConfigError


def new_cache(info: BackendInfo, is_caching: bool) -> PrefixCache:
    if not info.is_causal:
        # Nothing is remembered. Each input holds one page in name only, and there are always enough.
        return PrefixCache(2 * info.max_step_tokens, info.max_step_tokens, enabled=False)
    memories: list[PartialMemory] = []
    if info.window:
        memories.append(Windows(info.window_page_count, info.page_size, info.window, info.max_step_tokens, is_caching))
    if info.state_count:
        memories.append(States(info.state_count, info.page_size, is_caching))
    return PrefixCache(info.page_count, info.page_size, is_caching, memories)


def longest_sequence(info: BackendInfo, cache: PrefixCache, wanted: int | None) -> int:
    """It must fit alone, or preemption could not make room for it."""
    positions = info.context_length
    capacity = cache.capacity * info.page_size if info.is_causal else info.max_step_tokens
    if wanted is None:
        trained = info.pooler.pooling.max_length if info.pooler else None
        wanted = min(positions, capacity, trained or positions)
    if wanted > positions:
        raise ConfigError(f"max_model_len is {wanted}, but the model has only {positions} positions")
    if wanted > capacity:
        raise ConfigError(
            f"max_model_len is {wanted}, but the KV cache holds only {capacity} tokens: "
            "lower it, or raise kv_cache_memory_bytes"
        )
    if not cache.has_room_for(wanted):
        raise ConfigError(
            f"the KV cache has no room for the window or the state of a sequence of {wanted} tokens: "
            "pin fewer prompts, or raise kv_cache_memory_bytes"
        )
    return wanted
