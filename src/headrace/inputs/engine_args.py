"""vLLM's engine and server arguments: each is honoured, ignored with a note, or refused by name."""

import logging
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec

from headrace.config import EngineConfig
from headrace.errors import ConfigError

logger = logging.getLogger(__name__)

# These change only speed, loading or logging. A switch takes no value on the command line.
IGNORED_SWITCHES = """
    aggregate_engine_logging async_scheduling disable_async_output_proc disable_cascade_attn disable_custom_all_reduce
    disable_fastapi_docs disable_frontend_multiprocessing disable_hybrid_kv_cache_manager disable_log_requests
    disable_log_stats disable_uvicorn_access_log enable_chunked_prefill enable_expert_parallel enable_log_outputs
    enable_log_requests enable_request_id_headers enable_server_load_tracking enforce_eager language_model_only
    multi_step_stream_outputs trust_remote_code use_tqdm_on_load use_v2_block_manager
""".split()  # noqa: SIM905
IGNORED_OPTIONS = """
    api_server_count attention_backend block_size chat_template_content_format compilation_config
    distributed_executor_backend guided_decoding_backend limit_mm_per_prompt long_prefill_token_threshold
    max_cudagraph_capture_size max_log_len max_long_partial_prefills max_num_partial_prefills
    max_parallel_loading_workers max_seq_len_to_capture num_scheduler_steps num_speculative_tokens optimization_level
    preemption_mode prefix_caching_hash_algo safetensors_load_strategy scheduler_delay_factor
    speculative_config speculative_model stream_interval swap_space tokenizer_pool_size uvicorn_log_level
""".split()  # noqa: SIM905
# What these switch on is always on.
NEEDLESS_SWITCHES = ["enable_auto_tool_choice", "enable_prompt_tokens_details", "enable_tokenizer_info_endpoint"]


class Refusal(NamedTuple):
    reason: str
    harmless: tuple[Any, ...] = ()  # values that ask for what happens anyway

    @property
    def is_switch(self) -> bool:
        return any(value is False for value in self.harmless)


_LORA = "LoRA adapters are not supported: merge them into the weights"
_GENERATION = "only text generation is supported, not embeddings or scoring"
_OVERRIDES = "edit the model's config.json instead"

# These would change answers or security, or whether the model fits.
REFUSED = {
    "allowed_local_media_path": Refusal("images and audio are not supported", ("",)),
    "convert": Refusal(_GENERATION, ("auto", "none")),
    "cpu_offload_gb": Refusal("weights cannot be offloaded", (0,)),
    "data_parallel_size": Refusal("only `headrace serve --data-parallel-size` starts replicas", (1,)),
    "enable_lora": Refusal(_LORA, (False,)),
    "enable_prompt_embeds": Refusal("prompts must be text or token ids", (False,)),
    "enable_ssl_refresh": Refusal("certificates are read once, at start", (False,)),
    "hf_overrides": Refusal(_OVERRIDES, ({},)),
    "hf_token": Refusal("set HF_TOKEN instead"),
    "kv_cache_dtype": Refusal("keys and values are kept in 16 bits", ("auto", "float16")),
    "load_format": Refusal("the checkpoint says what it is", ("auto", "safetensors", "gguf")),
    "logits_processors": Refusal("plug-ins are not supported"),
    "logprobs_mode": Refusal("logprobs are always the model's own", ("raw_logprobs",)),
    "lora_modules": Refusal(_LORA),
    "max_lora_rank": Refusal(_LORA),
    "max_loras": Refusal(_LORA),
    "middleware": Refusal("plug-ins are not supported: put a proxy in front"),
    "pipeline_parallel_size": Refusal("use tensor_parallel_size", (1,)),
    "response_role": Refusal("replies come from the assistant", ("assistant",)),
    "return_tokens_as_token_ids": Refusal("logprobs show tokens as text", (False,)),
    "rope_scaling": Refusal(_OVERRIDES),
    "rope_theta": Refusal(_OVERRIDES),
    "runner": Refusal(_GENERATION, ("auto", "generate")),
    "skip_tokenizer_init": Refusal("the tokenizer is always loaded", (False,)),
    "structured_outputs_config": Refusal("llguidance is the only back end, and --reasoning-parser is a flag", ({},)),
    "task": Refusal(_GENERATION, ("auto", "generate")),
    "tokenizer_mode": Refusal("the tokenizer is read from tokenizer.json", ("auto", "hf")),
    "tool_parser_plugin": Refusal("plug-ins are not supported", ("",)),
    "trust_request_chat_template": Refusal("requests cannot bring a template", (False,)),
}

_SIZES = ("max_model_len", "max_num_batched_tokens", "max_num_queued_tokens", "kv_cache_memory_bytes")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def engine_config(arguments: Mapping[str, Any]) -> EngineConfig:
    """From names or flags; None means absent. Raises ConfigError for one that is refused or unknown."""
    settings, ignored = {}, []
    for key, value in arguments.items():
        name = key.lstrip("-").replace("-", "_")
        if value is None or name in NEEDLESS_SWITCHES:
            continue
        if name in EngineConfig.__struct_fields__:
            settings[name] = value
        elif name in IGNORED_SWITCHES or name in IGNORED_OPTIONS:
            ignored.append(key)
        elif name not in REFUSED:
            raise ConfigError(f"{key} is not a setting that headrace knows")
        elif value not in REFUSED[name].harmless:
            raise ConfigError(f"{key} is not supported: {REFUSED[name].reason}")
    if settings.get("max_model_len") in (-1, "-1", "auto"):
        del settings["max_model_len"]
    try:
        settings |= {name: size(settings[name]) for name in _SIZES if isinstance(settings.get(name), str)}
        config = msgspec.convert(settings, EngineConfig)
    except ValueError as error:
        raise ConfigError(f"a setting is wrong: {error}") from None
    if ignored:
        logger.warning("Ignoring what only tunes vLLM's speed, loading or logging: %s", ", ".join(ignored))
    return config


def size(text: str) -> int:
    """As in vLLM, 1k is 1000 and 1K is 1024."""
    if not (match := re.fullmatch(r"(\d+|\d+\.\d+(?=\D))([kmgKMG]?)", text)):
        raise ValueError(f"{text!r} is not a size such as 4096, 32k or 2G")
    return int(Decimal(match[1]) * _UNITS[match[2]])
