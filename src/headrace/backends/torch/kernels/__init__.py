"""The operations of a step, twice: in plain PyTorch, which defines them, and in the Triton language for GPUs."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from headrace.backends.torch.batch import Batch
from headrace.backends.torch.weights import PackedWeight


class Norm(NamedTuple):
    weight: Tensor  # float32
    eps: float


class Kernels(Protocol):
    """Activations are contiguous [rows, width]. `cache` is one layer's: [2, pages, kv heads, PAGE_SIZE, head size]."""

    def add_norm(self, residual: Tensor, delta: Tensor, norm: Norm) -> Tensor:
        """Add `delta` to the float32 `residual`, in place, and return that normalised, in the type of `delta`."""

    def gated_silu(self, gate_up: Tensor) -> Tensor: ...

    def packed_product(self, x: Tensor, weight: PackedWeight) -> Tensor: ...

    def rotate_and_store(
        self, qkv: Tensor, turns: Tensor, query_norm: Norm | None, key_norm: Norm | None, cache: Tensor, batch: Batch
    ) -> Tensor:
        """Write keys and values to the cache, and return the queries as [rows, heads, head size].

        A row of `turns` is RoPE's cosines, then its sines.
        """

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch, window: int | None) -> Tensor:
        """[rows, heads * head size], with zeros for padding."""

    def copy_pages(self, cache: Tensor, copies: Tensor) -> None:
        """In order. Here `cache` is every layer's, and a row of `copies` is a source and a target."""


def kernels_for(device: torch.device) -> Kernels:
    if device.type == "cuda":
        from headrace.backends.torch.kernels import fused

        return fused
    from headrace.backends.torch.kernels import plain

    return plain
