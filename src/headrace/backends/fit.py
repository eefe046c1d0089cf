"""Refuses a model that cannot run on this machine, from its shapes alone, before its weights are downloaded.

Every size here is a lower bound: the back end makes the exact plan once it has the files.
"""

import ctypes
import math

from headrace.backends.cpu.memory_plan import plan_kv_pages, size_text
from headrace.backends.cpu.resources import free_memory
from headrace.backends.load import gpu_numbers, settle_backend, visible_gpus
from headrace.checkpoints.weights import Matrix, QuantizedForm
from headrace.config import EngineConfig
from headrace.errors import ConfigError
from headrace.models.blocks import Model

_PAGE_TOKENS = 16
_KV_BYTES = 2  # of one channel of a key or a value


def check_fit(config: EngineConfig, model: Model) -> None:
    if config.max_model_len and config.max_model_len > model.context_length:
        raise ConfigError(
            f"max_model_len is {config.max_model_len}, but the model has only {model.context_length} positions"
        )
    if ":" in config.backend:  # a back end from elsewhere has needs of its own
        return
    config = settle_backend(config)
    if config.backend == "torch":
        from headrace.backends.torch.sharding import check_ranks

        check_ranks(model, config.tensor_parallel_size)
    matrices = {id(matrix): matrix for matrix in model.matrices}.values()  # a tied one counts once
    weight_bytes = sum(_least_bytes(matrix, config) for matrix in matrices)
    token_bytes = sum(2 * layer.heads * layer.head_size * _KV_BYTES for layer in model.key_values)
    if config.device == "cpu":
        _check_host(config, weight_bytes, token_bytes)
    else:
        _check_gpus(config, weight_bytes, token_bytes)


def _least_bytes(matrix: Matrix, config: EngineConfig) -> int:
    outputs, inputs = matrix.shape
    form = matrix.form
    if isinstance(form, QuantizedForm):
        scales = outputs * (inputs // form.group_size)
        return outputs * inputs * form.bits // 8 + scales
    if config.backend == "cpu" and not config.keeps_floats:
        return outputs * inputs
    return 2 * outputs * inputs  # also for float32, which settings often claim of files that have 16 bits


def _check_host(config: EngineConfig, weight_bytes: int, token_bytes: int) -> None:
    """Ranks on the CPU share the one memory."""
    pages = math.ceil((config.max_model_len or 1) / _PAGE_TOKENS)
    capacity = _PAGE_TOKENS * plan_kv_pages(config, weight_bytes, _PAGE_TOKENS * token_bytes, pages, free_memory())
    if config.max_model_len and config.max_model_len > capacity:
        raise ConfigError(
            f"max_model_len is {config.max_model_len}, but beside the weights the KV cache would hold only "
            f"{capacity} tokens: lower it, or give the cache more memory"
        )


def _check_gpus(config: EngineConfig, weight_bytes: int, token_bytes: int) -> None:
    ranks = config.tensor_parallel_size
    total = min(gpu_bytes(number) for number in gpu_numbers(config.device, ranks, visible_gpus()))
    allowed = int(total * (config.gpu_memory_utilization or 1))
    kv_bytes = config.kv_cache_memory_bytes or (config.max_model_len or 1) * token_bytes // ranks
    needed = weight_bytes // ranks + kv_bytes
    if needed > allowed:
        raise ConfigError(
            f"{config.model} needs at least {size_text(needed)} on each GPU, but may use {size_text(allowed)} of "
            f"{size_text(total)}: raise gpu_memory_utilization or tensor_parallel_size, or use a smaller checkpoint"
        )


def gpu_bytes(number: int) -> int:
    """A visible GPU's whole memory. Asks NVIDIA's driver, which takes none of it to answer."""
    driver = ctypes.CDLL("libcuda.so.1")
    device = ctypes.c_int()
    size = ctypes.c_size_t()
    status = driver.cuDeviceGet(ctypes.byref(device), number) or driver.cuDeviceTotalMem_v2(ctypes.byref(size), device)
    if status:
        raise ConfigError(f"NVIDIA's driver gave error {status} when asked for the memory of GPU {number}")
    return size.value
