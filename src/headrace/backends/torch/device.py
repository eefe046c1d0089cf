"""Choosing a device and a type for it, and moving data there without waiting."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from headrace.backends.cpu.resources import usable_cores
from headrace.backends.load import gpu_numbers
from headrace.backends.torch.memory_plan import GpuMemory
from headrace.backends.torch.sharding import Rank
from headrace.checkpoints.weights import Matrix
from headrace.config import EngineConfig
from headrace.errors import ConfigError
from headrace.models.blocks import DeltaNet, Experts, Mlp, Model

LEAST_CAPABILITY = (8, 0)
USUAL_MULTIPROCESSORS = 128  # steps are planned alike where there is no GPU


def claim_device(config: EngineConfig, rank: Rank) -> torch.device:
    """Make the rank's device this process's current one."""
    torch.set_num_threads(config.threads or max(usable_cores() // rank.ranks, 1))
    if config.device == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count == 0:
        raise ConfigError(
            f"PyTorch {torch.__version__} finds no GPU: check that it is a CUDA build, the driver, "
            "and CUDA_VISIBLE_DEVICES, or pass --device cpu"
        )
    device = torch.device("cuda", gpu_numbers(config.device, rank.ranks, count)[rank.number])
    capability = torch.cuda.get_device_capability(device)
    if capability < LEAST_CAPABILITY:
        raise ConfigError(
            f"{torch.cuda.get_device_name(device)} has compute capability {capability[0]}.{capability[1]}, "
            f"but the kernels need {LEAST_CAPABILITY[0]}.{LEAST_CAPABILITY[1]}: pass --device cpu"
        )
    torch.cuda.set_device(device)
    return device


def choose_dtype(config: EngineConfig, model: Model, device: torch.device) -> torch.dtype:
    """Of activations, the KV cache and float matrices."""
    if config.quantization == "int8":
        raise ConfigError("quantization int8 is only for the cpu back end: use a quantised checkpoint")
    name: str = config.dtype
    if name == "auto":
        name = "float32" if device.type == "cpu" else _own_type(model)
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _own_type(model: Model) -> str:
    """The type that rounds no stored weight, unless float16 would overflow."""
    exact = {id(matrix) for matrix in _held_in_float32(model)}
    stored = {matrix.form for matrix in model.matrices if isinstance(matrix.form, str) and id(matrix) not in exact}
    names = stored - {"float8"} or {"bfloat16" if stored else "float16"}
    if len(names) > 1:
        return "float32"
    # Nothing in training bounds a result that a norm follows.
    if names == {"float16"} and any(block.post_norm for block in model.blocks):
        return "bfloat16"
    return names.pop()


def _held_in_float32(model: Model) -> Iterator[Matrix | None]:
    yield model.embedding.positions
    yield model.embedding.segments
    for body in model.bodies:
        if isinstance(body, Experts):
            yield body.router.logits.weight
        elif isinstance(body, DeltaNet):
            yield body.decay.weight
            yield body.strength.weight
        elif isinstance(body, Mlp) and body.output_gate:
            yield body.output_gate.weight


def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return USUAL_MULTIPROCESSORS
    count: int = torch.cuda.get_device_properties(device).multi_processor_count
    return count


def gpu_memory(device: torch.device) -> GpuMemory | None:
    """After giving back what PyTorch holds and does not use."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    return GpuMemory(*torch.cuda.mem_get_info(device))


def staged(values: ArrayLike, dtype: type[np.generic], device: torch.device) -> Tensor:
    """On the host, in memory that `device` can copy from while the host goes on."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: ArrayLike, dtype: type[np.generic], device: torch.device) -> Tensor:
    return staged(values, dtype, device).to(device, non_blocking=True)
