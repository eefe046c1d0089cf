"""How much memory an engine needs, and where, from its model's shapes. What loads NumPy is imported late."""

import sys
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from headrace.backends.cpu.resources import free_memory
from headrace.backends.load import gpu_numbers, settle_backend, visible_gpus
from headrace.config import EngineConfig
from headrace.errors import HeadraceError
from headrace.settings.model_text import load_model_text
from headrace.settings.own_adapter import with_own_adapter
from headrace.settings.speculation import find_draft

Place = int | Literal["host"]  # or a GPU's number

_LEAST_TOKENS = 512
_MODEST_TOKENS = 8192


class Needs(NamedTuple):
    """Bytes in each of its places."""

    places: tuple[Place, ...]
    least: int  # below this it is refused
    modest: int  # other models are unloaded to give it this much
    most: int  # more would be of no use
    draft: int = 0  # the part of each that a draft model takes

    def with_extra(self, extra: int) -> int:
        return min(self.modest + extra, self.most)


def measure(config: EngineConfig, path: Path) -> Needs:
    """Blocks."""
    config, _ = with_own_adapter(config, path)
    own = _measure_alone(config, path)
    draft = _draft_bytes(config, path)
    return Needs(own.places, own.least + draft, own.modest + draft, own.most + draft, draft)


def _draft_bytes(config: EngineConfig, path: Path) -> int:
    if not config.speculative_config or config.speculation is False:
        return 0
    try:
        source = find_draft(config, load_model_text(path, config, None).tokenizer)
        return _measure_alone(source.config, Path(source.model_path)).modest if source else 0
    except HeadraceError:  # it is dropped when the model loads, with a line that says why
        return 0


def _measure_alone(config: EngineConfig, path: Path) -> Needs:
    from headrace.backends.cpu.memory_plan import DEFAULT_KV_BYTES, WORKING_BYTES
    from headrace.backends.fit import engine_bytes, gpu_bytes
    from headrace.models.load import outline_model
    from headrace.models.poolers.wishes import PoolingWishes

    if ":" in config.backend:  # a back end from elsewhere tells nothing of itself
        return _exactly(("host",), config.engine_memory_bytes or _stored_bytes(path) + WORKING_BYTES)
    config = settle_backend(config)
    gpus = [] if config.device == "cpu" else gpu_numbers(config.device, config.tensor_parallel_size, visible_gpus())
    places: tuple[Place, ...] = tuple(gpus) or ("host",)
    model = outline_model(path, config.max_model_len, PoolingWishes.of(config))
    if config.engine_memory_bytes:
        return _exactly(places, config.engine_memory_bytes)
    if gpus and config.gpu_memory_utilization:
        return _exactly(places, int(config.gpu_memory_utilization * gpu_bytes(gpus[0])))

    longest = config.max_model_len or model.context_length
    least = engine_bytes(config, model, config.max_model_len or min(longest, _LEAST_TOKENS))
    modest = engine_bytes(config, model, config.max_model_len or min(longest, _MODEST_TOKENS))
    if config.kv_cache_memory_bytes or not model.is_causal:
        return Needs(places, least, modest, modest)
    if gpus:
        return Needs(places, least, modest, sys.maxsize)
    with_default_cache = engine_bytes(config, model, 1) + DEFAULT_KV_BYTES * (2 if model.recurrents else 1)
    return Needs(places, least, modest, max(with_default_cache, engine_bytes(config, model, longest)))


def capacity_of(place: Place) -> int:
    from headrace.backends.fit import gpu_bytes

    return free_memory() if place == "host" else gpu_bytes(place)


def with_share(config: EngineConfig, size: int, places: tuple[Place, ...]) -> EngineConfig:
    """The settings that hold an engine to `size` bytes."""
    from headrace.backends.fit import gpu_bytes

    place = places[0]
    if place == "host":
        return replace(config, engine_memory_bytes=size)
    return replace(config, gpu_memory_utilization=min(size / gpu_bytes(place), 1.0))


def _exactly(places: tuple[Place, ...], size: int) -> Needs:
    return Needs(places, size, size, size)


def _stored_bytes(path: Path) -> int:
    files = path.iterdir() if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files if file.is_file())
