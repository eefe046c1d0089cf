"""What one replica takes from Ray."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from headrace.config import EngineConfig


class Claim(NamedTuple):
    engine: EngineConfig  # which uses just what is claimed
    cpus: int
    gpus: int


def claim(engine: EngineConfig, replicas: int, nodes: Sequence[Mapping[str, float]]) -> Claim:
    """`nodes` has each node's resources. Any GPU flag asks for GPUs, as the nodes that have them may join later."""
    on_gpu = engine.device == "cuda"
    if engine.device == "auto" and engine.backend in ("auto", "torch"):
        ranks_ask = engine.backend == "auto" and engine.tensor_parallel_size > 1
        on_gpu = ranks_ask or engine.gpu_memory_utilization is not None or any(node.get("GPU") for node in nodes)
    if on_gpu:
        return Claim(replace(engine, device="cuda"), engine.threads or 1, engine.tensor_parallel_size)
    threads = engine.threads or _even_share([int(node.get("CPU", 0)) for node in nodes], replicas)
    device = "cpu" if engine.device == "auto" else engine.device
    return Claim(replace(engine, device=device, threads=threads), cpus=threads, gpus=0)


def _even_share(cpus: Sequence[int], replicas: int) -> int:
    """The most threads with which all replicas fit on these nodes; at least 1."""
    shares = range(1, max(cpus, default=0) + 1)
    return max((share for share in shares if sum(each // share for each in cpus) >= replicas), default=1)
