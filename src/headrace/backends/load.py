"""Finds the back end that a configuration names, or that suits this machine. Imports only the one that it finds."""

import ctypes
import logging
import re
from collections.abc import Callable
from importlib.util import find_spec
from pkgutil import resolve_name

from msgspec.structs import replace

from headrace.backends.interface import Backend, Progress
from headrace.config import EngineConfig
from headrace.errors import ConfigError

logger = logging.getLogger(__name__)

BackendFactory = Callable[[EngineConfig, str, int, Progress], Backend]

BACKENDS = ("auto", "cpu", "torch")
_DEVICE = re.compile(r"auto|cpu|cuda(:[0-9]{1,2}(,[0-9]{1,2})*)?")


def load_backend(config: EngineConfig, model_path: str, tokenizer_size: int, progress: Progress) -> Backend:
    """`config.backend` is one of our names, or `module:factory` for a back end from elsewhere."""
    name = config.backend
    if ":" not in name:
        config = settle_backend(config)
        name = _factory_name(config)
    factory: BackendFactory = resolve_name(name)
    return factory(config, model_path, tokenizer_size, progress)


def settle_backend(config: EngineConfig) -> EngineConfig:
    """The same settings, with a `backend` and a `device` that are installed and are not "auto"."""
    _validate(config)
    backend = config.backend
    device = _choose_device(config) if config.device == "auto" else config.device
    if backend == "auto":
        backend = "cpu" if device == "cpu" else "torch"

    if backend == "torch":
        _require_extra(on_gpu=device != "cpu")
    elif device != "cpu":
        raise ConfigError(f"the cpu back end cannot run on device {device}")
    elif config.tensor_parallel_size > 1:
        logger.warning("the cpu back end ignores tensor_parallel_size")
    if device == "cpu" and config.gpu_memory_utilization is not None:
        logger.warning("gpu_memory_utilization is ignored, as the model runs on the CPU")
    return replace(config, backend=backend, device=device)


def visible_gpus() -> int:
    """Asks NVIDIA's driver, which applies CUDA_VISIBLE_DEVICES and needs no PyTorch."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return count.value if driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 else 0


def gpu_numbers(device: str, ranks: int, visible: int) -> list[int]:
    """Each rank's GPU: those that `cuda:N,M` lists, or with `cuda:N` those from N up."""
    numbers = [int(number) for number in (device.partition(":")[2] or "0").split(",")]
    if len(numbers) == 1:
        numbers = list(range(numbers[0], numbers[0] + ranks))
    numbers = numbers[:ranks]
    asked = f"device is {device} and tensor_parallel_size is {ranks}"
    if len(set(numbers)) < ranks:
        raise ConfigError(f"{asked}, but each rank needs a GPU of its own")
    if max(numbers) >= visible:
        raise ConfigError(f"{asked}, but the number of visible GPUs is {visible}")
    return numbers


def _factory_name(config: EngineConfig) -> str:
    if config.backend == "cpu":
        return "headrace.backends.cpu.backend:CpuBackend"
    if config.tensor_parallel_size == 1:
        return "headrace.backends.torch.backend:load_alone"
    return "headrace.backends.torch.ranks:Ranks"


def _choose_device(config: EngineConfig) -> str:
    if config.backend == "cpu":
        return "cpu"
    # Ranks also run on the CPU, but only where their back end is asked for by name.
    needs_gpus = config.backend == "auto" and config.tensor_parallel_size > 1
    return "cuda" if needs_gpus or visible_gpus() else "cpu"


def _validate(config: EngineConfig) -> None:
    if config.backend not in BACKENDS:
        raise ConfigError(f"backend must be one of {', '.join(BACKENDS)}, not {config.backend!r}")
    if not _DEVICE.fullmatch(config.device):
        raise ConfigError(f"device must be one of auto, cpu, cuda, cuda:N, cuda:N,M, not {config.device!r}")
    if config.tensor_parallel_size < 1:
        raise ConfigError(f"tensor_parallel_size must be at least 1, not {config.tensor_parallel_size}")
    if config.gpu_memory_utilization is not None and not 0 < config.gpu_memory_utilization <= 1:
        raise ConfigError(f"gpu_memory_utilization must be above 0 and at most 1, not {config.gpu_memory_utilization}")


def _require_extra(on_gpu: bool) -> None:
    needed = ("torch", "triton") if on_gpu else ("torch",)
    missing = " and ".join(package for package in needed if find_spec(package) is None)
    install = "run `pip install '.[gpu]'` in headrace's folder"
    if missing and on_gpu:
        raise ConfigError(f"a GPU needs {missing}: {install}, or pass --device cpu")
    if missing:
        raise ConfigError(f"the torch back end needs {missing}: {install}")
