"""Decides, before anything is loaded, whether a model fits in the host's memory and how large its pools are."""

from headrace.backends.memory import Demand, Pools
from headrace.config import EngineConfig
from headrace.errors import ConfigError

DEFAULT_KV_BYTES = 4 << 30
WORKING_BYTES = 256 << 20  # the interpreter, activations, logits, and the rows that are being loaded


def plan_pools(config: EngineConfig, weight_bytes: int, demand: Demand, max_length: int, free: int) -> Pools:
    """`max_length` is the longest sequence that may come. Unless the user asked for it, the pools may hold less."""
    spare = _spare_bytes(config, weight_bytes, demand, free)
    if config.kv_cache_memory_bytes is None or not any(demand.sizes):
        budget = _default_budget(config, demand, max_length, spare)
    else:
        budget = config.kv_cache_memory_bytes
        _check_budget(budget, demand, spare)
    return split_budget(config, demand, budget, max_length)


def split_budget(config: EngineConfig, demand: Demand, budget: int, max_length: int) -> Pools:
    if not any(demand.sizes):
        return Pools(0)
    if demand.sizes.states and not config.max_model_len:
        # Every sequence needs a state, so room for one very long sequence must not crowd out all the others.
        pages_in_half = demand.split(budget // 2, max_length).pages
        max_length = min(max_length, max(pages_in_half, 1) * demand.page_size)
    return demand.split(budget, max_length)


def _spare_bytes(config: EngineConfig, weight_bytes: int, demand: Demand, free: int) -> int:
    limit = min(free, config.engine_memory_bytes or free)
    needed = weight_bytes + WORKING_BYTES + demand.bytes_of_sequence(2 * demand.page_size)
    if needed > limit:
        bound = f"{size_text(free)} is free" if limit == free else f"engine_memory_bytes is {size_text(limit)}"
        remedy = "drop --quantization none and --dtype, " if config.keeps_floats else ""
        raise ConfigError(
            f"{config.model} needs {size_text(needed)} of memory, but {bound}: "
            f"{remedy}use a 4-bit or a smaller checkpoint, or raise the memory limit"
        )
    return limit - weight_bytes - WORKING_BYTES


def _default_budget(config: EngineConfig, demand: Demand, max_length: int, spare: int) -> int:
    """4 GiB or one longest sequence, and 4 GiB more for states, within half of what the weights leave free."""
    if config.engine_memory_bytes:
        return spare
    longest = demand.bytes_of_sequence(max_length)
    wanted = max(DEFAULT_KV_BYTES, longest)
    if demand.sizes.states:
        wanted += DEFAULT_KV_BYTES
    # A length that was asked for may take more than half.
    least = demand.bytes_of_sequence(config.max_model_len or 1)
    return max(min(wanted, spare // 2), min(least, spare))


def _check_budget(budget: int, demand: Demand, spare: int) -> None:
    if budget > spare:
        raise ConfigError(
            f"kv_cache_memory_bytes is {size_text(budget)}, but only {size_text(spare)} is free beside the weights"
        )
    least = demand.bytes_of_sequence(1)
    if budget < least:
        with_states = " with the fewest states" if demand.sizes.states else ""
        raise ConfigError(f"kv_cache_memory_bytes is {budget}, but one page of this model{with_states} takes {least}")


def size_text(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
