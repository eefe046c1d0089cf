"""The settings of an engine, under vLLM's names."""

import math
from typing import Any, Literal, get_args

import msgspec

from headrace.errors import ConfigError
from headrace.limits import MAX_ADAPTER_SETTING

Dtype = Literal["auto", "float32", "float", "float16", "half", "bfloat16"]

# Beside our own two, vLLM's names for formats that we read: the checkpoint itself says which one it is.
QUANTIZATIONS = (
    *("none", "int8", "gptq", "gptq_marlin", "awq", "awq_marlin", "moe_wna16", "compressed-tensors", "gguf"),
    *("fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "gpt_oss_mxfp4"),
    *("modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"),
)
LOAD_FORMATS = ("auto", "safetensors", "gguf", "dummy")  # a checkpoint says what it is, so only the last has an effect
_COUNTS = (
    "threads",
    "kv_cache_memory_bytes",
    "engine_memory_bytes",
    "max_lora_rank",
    "max_loras",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "max_num_queued_reqs",
    "max_num_queued_tokens",
)


class EngineConfig(msgspec.Struct, frozen=True, kw_only=True):
    """What to load and how to run it. None leaves the choice to the engine."""

    model: str
    revision: str | None = None
    download_dir: str | None = None
    hf_token: str | None = None  # in place of HF_TOKEN
    tokenizer: str | None = None
    load_format: str = "auto"  # "dummy" makes random weights from config.json, and reads none

    runner: Literal["auto", "generate", "pooling"] = "auto"
    convert: Literal["auto", "none", "embed", "classify"] = "auto"  # what to make of a model that generates
    pooler_config: dict[str, Any] | None = None

    generation_config: str = "auto"  # or "vllm" for no defaults, or a folder that has a generation_config.json
    override_generation_config: dict[str, Any] | None = None
    default_chat_template_kwargs: dict[str, Any] | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    pin_prompt: list[str] | None = None  # the texts of system prompts

    dtype: Dtype = "auto"
    quantization: str | None = None
    backend: str = "auto"
    device: str = "auto"
    tensor_parallel_size: int = 1
    gpu_memory_utilization: float | None = None
    threads: int | None = None
    kv_cache_memory_bytes: int | None = None
    engine_memory_bytes: int | None = None  # of the host's memory: weights, caches and all else

    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    enable_prefix_caching: bool = True
    max_logprobs: int = 20
    seed: int | None = None
    scheduling_policy: Literal["priority", "fcfs"] = "priority"  # of one tenant's requests; fcfs is strictly by arrival

    enable_lora: bool = False
    max_loras: int = 8  # adapters that the engine holds at once
    max_lora_rank: int = 16

    speculation: bool | None = None  # None: on with the CPU back end, and wherever `speculative_config` is set
    speculative_config: dict[str, Any] | None = None

    max_num_queued_reqs: int = 4096  # waiting and running
    max_num_queued_tokens: int = 2**21  # uncached, in the prompts that have had no token yet
    max_ttft: float | None = None
    step_timeout: float = 300.0

    def __post_init__(self) -> None:
        if self.dtype not in get_args(Dtype):
            raise ConfigError(f"dtype must be one of {', '.join(get_args(Dtype))}, not {self.dtype!r}")
        if self.load_format not in LOAD_FORMATS:
            raise ConfigError(f"load_format must be one of {', '.join(LOAD_FORMATS)}, not {self.load_format!r}")
        if self.quantization not in (None, *QUANTIZATIONS):
            raise ConfigError(f"quantization must be one of {', '.join(QUANTIZATIONS)}, not {self.quantization!r}")
        if self.scheduling_policy not in ("priority", "fcfs"):
            raise ConfigError(f"scheduling_policy must be priority or fcfs, not {self.scheduling_policy!r}")
        for name in _COUNTS:
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < 1):
                raise ConfigError(f"{name} must be a whole number of at least 1, not {value!r}")
        for name in ("max_loras", "max_lora_rank"):
            if getattr(self, name) > MAX_ADAPTER_SETTING:
                raise ConfigError(f"{name} must be at most {MAX_ADAPTER_SETTING}, not {getattr(self, name)}")
        if not isinstance(self.max_logprobs, int) or self.max_logprobs < 0:
            raise ConfigError(f"max_logprobs must be a whole number of at least 0, not {self.max_logprobs!r}")
        for name in ("max_ttft", "step_timeout"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise ConfigError(f"{name} must be a number of seconds above 0, not {value!r}")
        if self.pin_prompt and not self.enable_prefix_caching:
            raise ConfigError("pin_prompt needs prefix caching")

    @property
    def adapter_places(self) -> int:
        return self.max_loras if self.enable_lora else 0

    @property
    def asks_to_speculate(self) -> bool:
        """Whether the operator has, and has not left it to the engine."""
        return bool(self.speculative_config) if self.speculation is None else self.speculation

    @property
    def keeps_floats(self) -> bool:
        """Whether 16-bit and 32-bit matrices stay exact. Otherwise the CPU back end makes them int8."""
        return self.quantization == "none" or (self.dtype != "auto" and self.quantization != "int8")
