# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"
"""Norms over a row, alone or with all that happens between one block's result and the next one's input."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.torch.kernels import Joint, Norm


def norm_fields(norm: Norm | None) -> tuple[Tensor | None, float, Tensor | None]:
    """For a kernel to spread into a call, as Triton 3.6 cannot pass on a tuple that holds None."""
    return norm or (None, 0.0, None)


def add_norm(residual: Tensor, delta: Tensor, joint: Joint, norm: Norm | None, dtype: torch.dtype) -> Tensor:
    rows, width = delta.shape
    result = torch.empty_like(delta, dtype=dtype)
    _add_norm[(rows,)](
        residual,
        delta,
        result,
        norm_fields(joint.post_norm),
        joint.scale,
        norm_fields(joint.sum_norm),
        joint.sum_scale,
        norm_fields(norm),
        width,
        triton.next_power_of_2(width),
        num_warps=8,
    )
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
    added = _normed(tl.load(delta + at, inside, 0.0).to(tl.float32), column, width, *post_norm)
    x = sum_scale * _normed(tl.load(residual + at, inside, 0.0) + scale * added, column, width, *sum_norm)
    tl.store(residual + at, x, inside)
    tl.store(result + at, _normed(x, column, width, *norm), inside)


@triton.jit
def _normalize(x, result, norm, width: tl.constexpr, block: tl.constexpr):
    column = tl.arange(0, block)
    inside = column < width
    at = tl.program_id(0).to(tl.int64) * width + column
    tl.store(result + at, _normed(tl.load(x + at, inside, 0.0).to(tl.float32), column, width, *norm), inside)


@triton.jit
def _normed(x, column, width: tl.constexpr, weight, eps, bias):
    """Past `width`, `x` is zero, and so is the result."""
    if weight is not None:
        inside = column < width
        if bias is not None:
            x = tl.where(inside, x - tl.sum(x) / width, 0.0)
        x = x * tl.rsqrt(tl.sum(x * x) / width + eps) * tl.load(weight + column, inside, 0.0)
        if bias is not None:
            x += tl.load(bias + column, inside, 0.0)
    return x
