"""Finds the back end that a configuration names."""

from collections.abc import Callable
from pkgutil import resolve_name

from headrace.backends.interface import Backend, Progress
from headrace.config import EngineConfig
from headrace.errors import ConfigError

BackendFactory = Callable[[EngineConfig, str, int, Progress], Backend]

_CPU = "headrace.backends.cpu.backend:CpuBackend"
_BY_NAME = {"auto": _CPU, "cpu": _CPU}


def load_backend(config: EngineConfig, model_path: str, tokenizer_size: int, progress: Progress) -> Backend:
    """`config.backend` is one of our names, or `module:factory` for a back end from elsewhere."""
    if config.backend not in _BY_NAME and ":" not in config.backend:
        raise ConfigError(f"backend must be one of {', '.join(_BY_NAME)}, not {config.backend!r}")
    factory: BackendFactory = resolve_name(_BY_NAME.get(config.backend, config.backend))
    return factory(config, model_path, tokenizer_size, progress)
