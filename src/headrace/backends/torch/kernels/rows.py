# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"
"""Operations within a row: the residual sum with its norm, and the MLP's gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.torch.kernels import Norm

GATE_BLOCK = 1024


def add_norm(residual: Tensor, delta: Tensor, norm: Norm) -> Tensor:
    rows, width = delta.shape
    normed = torch.empty_like(delta)
    _add_norm[(rows,)](
        residual, delta, norm.weight, normed, norm.eps, width, triton.next_power_of_2(width), num_warps=8
    )
    return normed


def gated_silu(gate_up: Tensor) -> Tensor:
    rows = len(gate_up)
    width = gate_up.shape[1] // 2
    gated = gate_up.new_empty((rows, width))
    _gated_silu[rows, triton.cdiv(width, GATE_BLOCK)](gate_up, gated, width, GATE_BLOCK)
    return gated


@triton.jit
def _add_norm(residual, delta, weight, normed, eps, width: tl.constexpr, block: tl.constexpr):
    column = tl.arange(0, block)
    inside = column < width
    at = tl.program_id(0).to(tl.int64) * width + column
    x = tl.load(residual + at, inside, 0.0) + tl.load(delta + at, inside, 0.0).to(tl.float32)
    tl.store(residual + at, x, inside)
    tl.store(normed + at, x * tl.rsqrt(tl.sum(x * x) / width + eps) * tl.load(weight + column, inside), inside)


@triton.jit
def _gated_silu(gate_up, gated, width: tl.constexpr, block: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * block + tl.arange(0, block)
    inside = column < width
    gate = tl.load(gate_up + row * 2 * width + column, inside).to(tl.float32)
    up = tl.load(gate_up + row * 2 * width + width + column, inside).to(tl.float32)
    tl.store(gated + row * width + column, gate * tl.sigmoid(gate) * up, inside)
