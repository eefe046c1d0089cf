# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"
"""Norms over a row, alone or with all that happens between one block's result and the next one's input."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.torch.kernels import Joint, Norm


def add_norm(residual: Tensor, delta: Tensor, joint: Joint, norm: Norm | None, dtype: torch.dtype) -> Tensor:
    rows, width = delta.shape
    result = torch.empty_like(delta, dtype=dtype)
    _add_norm[(rows,)](residual, delta, result, *joint, norm, width, triton.next_power_of_2(width), num_warps=8)
    return result


def normalize(x: Tensor, norm: Norm | None, dtype: torch.dtype) -> Tensor:
    if norm is None:
        return x.to(dtype)
    rows, width = x.shape
    result = torch.empty_like(x, dtype=dtype)
    _normalize[(rows,)](x, result, norm, width, triton.next_power_of_2(width), num_warps=8 if width > 256 else 1)
    return result


@triton.jit
def _add_norm(
    residual, delta, result, post_norm, scale, sum_norm, sum_scale, norm, width: tl.constexpr, block: tl.constexpr
):
    column = tl.arange(0, block)
    inside = column < width
    at = tl.program_id(0).to(tl.int64) * width + column
    added = _normed(tl.load(delta + at, inside, 0.0).to(tl.float32), post_norm, column, width)
    x = sum_scale * _normed(tl.load(residual + at, inside, 0.0) + scale * added, sum_norm, column, width)
    tl.store(residual + at, x, inside)
    tl.store(result + at, _normed(x, norm, column, width), inside)


@triton.jit
def _normalize(x, result, norm, width: tl.constexpr, block: tl.constexpr):
    column = tl.arange(0, block)
    inside = column < width
    at = tl.program_id(0).to(tl.int64) * width + column
    tl.store(result + at, _normed(tl.load(x + at, inside, 0.0).to(tl.float32), norm, column, width), inside)


@triton.jit
def _normed(x, norm, column, width: tl.constexpr):
    """Past `width`, `x` is zero, and so is the result."""
    if norm is not None:
        inside = column < width
        if norm.bias is not None:
            x = tl.where(inside, x - tl.sum(x) / width, 0.0)
        x = x * tl.rsqrt(tl.sum(x * x) / width + norm.eps) * tl.load(norm.weight + column, inside, 0.0)
        if norm.bias is not None:
            x += tl.load(norm.bias + column, inside, 0.0)
    return x
