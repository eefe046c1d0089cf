"""vLLM's environment variables. All but the few named here tune its kernels, its processes or its logs."""

import os
import re
from decimal import Decimal

from msgspec.structs import replace

from headrace import limits
from headrace.config import EngineConfig
from headrace.errors import ConfigError
from headrace.text_files import at_home

_CACHE_GIB = "VLLM_CPU_KVCACHE_SPACE"
_READ_BY_THE_SERVER = ("VLLM_API_KEY", "VLLM_HTTP_TIMEOUT_KEEP_ALIVE")

# Limits on a request, each with the lesser of vLLM's default and our own limit. One below that was set as a guard.
_LIMITS = {
    "VLLM_HTTP_MAX_REQUEST_BODY_SIZE": limits.MAX_BODY_BYTES,
    "VLLM_MAX_COMPLETION_PROMPTS": 1024,
    "VLLM_MAX_N_SEQUENCES": limits.MAX_CHOICES,
    "VLLM_MAX_STOP_STRINGS": 4,
    "VLLM_MAX_STOP_TOKEN_IDS": 128,
    "VLLM_MAX_TOKENIZE_TOKENS": 2**17,
}


def with_environment(config: EngineConfig) -> EngineConfig:
    """A setting wins over a variable. Raises ConfigError for a variable that would change answers or security."""
    if _read("VLLM_MODEL_REDIRECT_PATH"):
        raise ConfigError("VLLM_MODEL_REDIRECT_PATH is not supported: name the model's folder, and unset it")
    if _is_on("VLLM_USE_MODELSCOPE") and not at_home(config.model).exists():
        raise ConfigError("VLLM_USE_MODELSCOPE is not supported: download the model, and name its folder")
    if _is_on("VLLM_BATCH_INVARIANT") and (config.backend == "torch" or not _runs_on_cpu(config)):
        raise ConfigError("VLLM_BATCH_INVARIANT is not supported: only the cpu back end answers alike in any batch")
    for name, least in _LIMITS.items():
        if 0 < _number(name) < least:
            raise ConfigError(f"{name} is not supported below {least}: the limits on a request are fixed")

    cache_bytes = int(_number(_CACHE_GIB) * 2**30)
    if cache_bytes > 0 and config.kv_cache_memory_bytes is None and _runs_on_cpu(config):
        return replace(config, kv_cache_memory_bytes=cache_bytes)
    return config


def ignored_variables() -> list[str]:
    known = {_CACHE_GIB, "VLLM_BATCH_INVARIANT", *_READ_BY_THE_SERVER}
    return sorted(name for name in os.environ if name.startswith("VLLM_") and name not in known)


def _runs_on_cpu(config: EngineConfig) -> bool:
    from headrace.backends.load import visible_gpus

    if config.device != "auto":
        return config.device == "cpu"
    return config.backend == "cpu" or not visible_gpus()


def _read(name: str) -> str:
    return os.environ.get(name, "").strip()


def _is_on(name: str) -> bool:
    return _read(name).lower() in ("1", "true")


def _number(name: str) -> Decimal:
    """0 if it is not set."""
    text = _read(name) or "0"
    if not re.fullmatch(r"-?[0-9]{1,12}(\.[0-9]+)?", text):
        raise ConfigError(f"{name} must be a number, not {text!r}")
    return Decimal(text)
