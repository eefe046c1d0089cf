"""From vLLM's arguments to an engine's settings: each is honoured, ignored with a note, or refused by name."""

import logging
import os
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import msgspec

from headrace.config import EngineConfig
from headrace.errors import ConfigError
from headrace.limits import MAX_UNLIMITED_LOGPROBS
from headrace.settings.foreign import pass_over, plain_name
from headrace.settings.vllm_environment import ignored_variables, with_environment
from headrace.settings.vllm_settings import VLLM_SETTINGS

logger = logging.getLogger(__name__)

_SIZES = (
    "max_model_len",
    "max_num_batched_tokens",
    "max_num_queued_tokens",
    "kv_cache_memory_bytes",
    "engine_memory_bytes",
)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
# vLLM's other ways to read the same weights.
_LOADERS = ("fastsafetensors", "hf", "instanttensor", "npcache", "pt", "runai_streamer")
# The short forms of the keys of `speculative_config`, and their flags in older releases of vLLM.
SPECULATION_KEYS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
    "speculative_model": "model",
    "speculative_model_quantization": "quantization",
    "num_speculative_tokens": "num_speculative_tokens",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
}
# What the values of vLLM's older `task` stand for.
_TASKS = {
    "generate": {"runner": "generate"},
    "embed": {"convert": "embed"},
    "embedding": {"convert": "embed"},
    "classify": {"convert": "classify"},
    "score": {"runner": "pooling"},
}
_POOLER_OVERRIDES = ("classifier_from_token", "is_matryoshka", "matryoshka_dimensions")


def engine_config(arguments: Mapping[str, Any]) -> EngineConfig:
    """From names or flags, and the environment. Raises ConfigError for one that is refused or unknown."""
    settings = {}
    speculation = {}
    others = {}
    for key, value in arguments.items():
        if value is None:
            continue
        if plain_name(key) in EngineConfig.__struct_fields__:
            settings[plain_name(key)] = value
        elif plain_name(key) in SPECULATION_KEYS:
            speculation[SPECULATION_KEYS[plain_name(key)]] = value
        else:
            others[key] = value
    others = {key: _take_what_is_honoured(plain_name(key), value, settings) for key, value in others.items()}
    ignored = pass_over(VLLM_SETTINGS, others) + ignored_variables()
    config = with_environment(_convert(settings))
    if speculation:
        config = msgspec.structs.replace(config, speculative_config=(config.speculative_config or {}) | speculation)
    if ignored:
        logger.warning("Ignoring what only tunes vLLM's speed, loading or logging: %s", ", ".join(ignored))
    return config


def size(text: str) -> int:
    """As in vLLM, 1k is 1000 and 1K is 1024."""
    match = re.fullmatch(r"(\d+|\d+\.\d+(?=\D))([kmgKMG]?)", text)
    if not match:
        raise ValueError(f"{text!r} is not a size such as 4096, 32k or 2G")
    return int(Decimal(match[1]) * _UNITS[match[2]])


def _take_what_is_honoured(name: str, value: Any, settings: dict[str, Any]) -> Any:
    """Some arguments are another way to give a setting of ours. Moves that into `settings`, and returns the rest."""
    if name == "structured_outputs_config" and isinstance(value, dict) and value.get("reasoning_parser"):
        settings.setdefault("reasoning_parser", value["reasoning_parser"])
        return value | {"reasoning_parser": None}
    if name == "task" and str(value) in _TASKS:
        settings |= _TASKS[value] | settings
        return None
    if name == "override_pooler_config" and isinstance(value, dict):
        settings["pooler_config"] = value | settings.get("pooler_config", {})
        return None
    if name == "hf_overrides" and isinstance(value, dict):
        return _take_pooler_overrides(value, settings)
    if name == "tokenizer_revision":
        is_the_models = settings.get("tokenizer") in (None, settings.get("model"))
        revision = settings.get("revision", "main") if is_the_models else "main"
        return None if str(value) == revision else value
    if name == "device_ids":
        numbers = re.sub(r"[][ ]", "", str(value))  # from "2,5" or [2, 5]
        if re.fullmatch(r"[0-9]+(,[0-9]+)*", numbers):
            settings["device"] = f"cuda:{numbers}"
            return None
    return value


def _take_pooler_overrides(overrides: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    taken = {key: overrides[key] for key in _POOLER_OVERRIDES if key in overrides}
    if taken:
        settings["pooler_config"] = taken | settings.get("pooler_config", {})
    implied = ("architectures", "is_original_qwen3_reranker") if "classifier_from_token" in taken else ()
    return {key: value for key, value in overrides.items() if key not in (*taken, *implied)}


def _convert(settings: Mapping[str, Any]) -> EngineConfig:
    try:
        plain = {name: _plain_value(name, value) for name, value in settings.items()}
        given = {name: value for name, value in plain.items() if value is not None}
        return msgspec.convert(given, EngineConfig, strict=False)  # as in vLLM, "8" and 8.0 are 8
    except ValueError as error:
        raise ConfigError(f"a setting is wrong: {error}") from None


def _plain_value(name: str, value: object) -> object:
    """None where it asks for the default."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if name == "dtype":
        return str(value).removeprefix("torch.")
    if name == "max_model_len" and value in (-1, "-1", "auto"):
        return None
    if name == "max_logprobs" and value in (-1, "-1"):
        return MAX_UNLIMITED_LOGPROBS
    if name == "hf_token":
        is_switch = str(value).lower() in ("true", "false", "none")  # each leaves it to HF_TOKEN or the saved token
        return None if is_switch else str(value).strip() or None
    if name == "load_format" and value in _LOADERS:
        return None
    if name != "model" and value in ("", "None"):
        return None
    if name in _SIZES and isinstance(value, str):
        return size(value)
    return value
