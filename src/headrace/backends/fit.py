"""What a model needs of this machine, from its shapes alone, before its weights are downloaded.

These are bounds: the back end makes the exact plan once it has the files.
"""

import ctypes
import math

from headrace.backends.adapter_room import adapter_bytes
from headrace.backends.cpu.exact import sensitive_matrices
from headrace.backends.cpu.memory_plan import WORKING_BYTES, plan_pools, size_text
from headrace.backends.cpu.resources import free_memory
from headrace.backends.load import gpu_numbers, settle_backend, visible_gpus
from headrace.backends.memory import GPU_MARGIN_BYTES, Demand, Groups, Pools
from headrace.checkpoints.weights import FactorForm, Matrix, QuantizedForm
from headrace.config import EngineConfig
from headrace.errors import ConfigError
from headrace.models.blocks import DeltaNet, KeyValues, Model, Recurrent

_PAGE_TOKENS = 16
_KV_BYTES = 2  # of one channel of a key or a value
_FLOAT_BYTES = 4

_PADDING = 64  # no back end pads a matrix's sides to more than a multiple of this
_SLACK = 1.05  # for norms, biases, and an MLP's heavy units
_MOST_STEP_TOKENS = 2048  # of any back end's default
_TORCH_BYTES = 1 << 30  # what PyTorch and its steps take on the host
_GPU_STEP_BYTES = 3 << 29  # graphs, cuBLAS and the largest step, which the engine measures when it starts


def check_fit(config: EngineConfig, model: Model) -> None:
    """Refuse a model that surely cannot run."""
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
    weight_bytes = sum(_least_bytes(matrix, config) for matrix in _distinct_matrices(model))
    demand = _least_demand(config, _groups(config, model))
    if config.device == "cpu":
        _check_host(config, weight_bytes, demand)
    else:
        _check_gpus(config, weight_bytes, demand)


def engine_bytes(config: EngineConfig, model: Model, length: int) -> int:
    """Enough for the engine to start and hold one sequence of `length` tokens: on each GPU, or else on the host.

    The settings' back end and device must be settled.
    """
    weight_bytes = math.ceil(_SLACK * sum(_most_bytes(matrix, config) for matrix in _distinct_matrices(model)))
    if config.backend == "cpu":  # these are held as floats, whatever their form
        weight_bytes += sum(_FLOAT_BYTES * math.prod(_padded(matrix)) for matrix in sensitive_matrices(model))
    value_bytes = 2 if config.backend == "cpu" else _torch_float_bytes(config)
    # Ranks may each have to hold one of an adapter's two factors whole.
    cache_bytes = _most_cache_bytes(config, model, length) + adapter_bytes(config, model, value_bytes)
    if config.backend == "cpu":
        return weight_bytes + WORKING_BYTES + cache_bytes
    ranks = config.tensor_parallel_size
    if config.device == "cpu":
        return weight_bytes + ranks * (_TORCH_BYTES + cache_bytes)
    return weight_bytes // ranks + GPU_MARGIN_BYTES + _GPU_STEP_BYTES + cache_bytes


def _distinct_matrices(model: Model) -> list[Matrix]:
    """A tied one counts once."""
    return list({id(matrix): matrix for matrix in model.matrices}.values())


def _groups(config: EngineConfig, model: Model) -> Groups:
    return Groups.of(model, config.max_model_len or model.context_length)


def _least_bytes(matrix: Matrix, config: EngineConfig) -> int:
    outputs, inputs = matrix.shape
    form = matrix.form
    if isinstance(form, QuantizedForm):
        scales = outputs * (inputs // form.group_size)
        return outputs * inputs * form.bits // 8 + scales
    if config.backend == "cpu" and not config.keeps_floats:
        return outputs * inputs
    return 2 * outputs * inputs  # also for float32, which settings often claim of files that have 16 bits


def _padded(matrix: Matrix) -> list[int]:
    return [math.ceil(side / _PADDING) * _PADDING for side in matrix.shape]


def _most_bytes(matrix: Matrix, config: EngineConfig) -> float:
    outputs, inputs = _padded(matrix)
    form = matrix.form
    if isinstance(form, QuantizedForm):
        factor_bytes = _factor_bytes(form.scale, config) + _factor_bytes(form.offset, config)
        return outputs * inputs * (form.bits / 8 + factor_bytes / form.group_size)
    if config.backend == "cpu" and not config.keeps_floats:
        return outputs * (inputs + _FLOAT_BYTES)  # with a scale for each output
    if config.backend == "cpu":
        return outputs * inputs * (2 if form in ("float16", "bfloat16") else 4)
    return outputs * inputs * _torch_float_bytes(config)


def _factor_bytes(form: FactorForm | None, config: EngineConfig) -> float:
    """For each group."""
    if form is None:
        return 0
    if config.backend != "cpu":
        return 4
    base_bytes = 2 if form.dtype == "float16" else 4
    multiplier_bytes = 1 if form.has_multiplier else 0
    return base_bytes / form.span + multiplier_bytes


def _torch_float_bytes(config: EngineConfig) -> int:
    return 4 if config.device == "cpu" or config.dtype in ("float", "float32") else 2


def _least_demand(config: EngineConfig, groups: Groups) -> Demand:
    sizes = Pools(
        pages=_least_page_bytes(groups.full),
        window_pages=_least_page_bytes(groups.windowed),
        states=sum(_least_state_bytes(body) for body in groups.recurrent),
    )
    return Demand(sizes, _PAGE_TOKENS, groups.window, config.max_num_batched_tokens or 1, config.max_num_seqs)


def _least_page_bytes(layers: list[KeyValues]) -> int:
    return sum(2 * layer.heads * layer.head_size for layer in layers) * _KV_BYTES * _PAGE_TOKENS


def _least_state_bytes(body: Recurrent) -> int:
    channels, taps = body.convolution.shape
    numbers: int = channels * (taps - 1)
    if isinstance(body, DeltaNet):
        numbers += body.value_heads * body.key_size * body.value_size
    return numbers * _FLOAT_BYTES


def _most_cache_bytes(config: EngineConfig, model: Model, length: int) -> int:
    """On each rank, as ranks may have to repeat KV heads."""
    if not model.is_causal:
        return 0
    if config.kv_cache_memory_bytes:
        return config.kv_cache_memory_bytes
    from headrace.backends.cpu.caches import demand_of  # late: the GPU's checks run where no C++ has been built

    demand = demand_of(_groups(config, model), config, config.max_num_batched_tokens or _MOST_STEP_TOKENS)
    cache_bytes = demand.bytes_of_sequence(length + 4 * _PAGE_TOKENS)  # a back end's pages may be larger
    if demand.sizes.states and not config.max_model_len:
        cache_bytes *= 2  # one sequence gets only half
    if config.backend == "torch":
        cache_bytes *= _torch_float_bytes(config) // _KV_BYTES
    return cache_bytes


def _check_host(config: EngineConfig, weight_bytes: int, demand: Demand) -> None:
    """Ranks on the CPU share the one memory."""
    pools = plan_pools(config, weight_bytes, demand, config.max_model_len or 1, free_memory())
    capacity = pools.pages * _PAGE_TOKENS
    if any(demand.sizes) and config.max_model_len and config.max_model_len > capacity:
        raise ConfigError(
            f"max_model_len is {config.max_model_len}, but beside the weights the KV cache would hold only "
            f"{capacity} tokens: lower it, or give the cache more memory"
        )


def _check_gpus(config: EngineConfig, weight_bytes: int, demand: Demand) -> None:
    ranks = config.tensor_parallel_size
    total = min(gpu_bytes(number) for number in gpu_numbers(config.device, ranks, visible_gpus()))
    allowed = int(total * (config.gpu_memory_utilization or 1))
    kv_bytes = config.kv_cache_memory_bytes or demand.bytes_of_sequence(config.max_model_len or 1) // ranks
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
