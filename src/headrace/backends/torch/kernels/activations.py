# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"
"""An activation, times what it gates."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.torch.kernels import Activation
from headrace.models.blocks import ClampedGate

BLOCK = 1024


def activate(gate: Tensor, factor: Tensor | None, activation: Activation) -> Tensor:
    rows, width = gate.shape
    result = gate.new_empty((rows, width))
    clamp = activation if isinstance(activation, ClampedGate) else None
    _activate[rows, triton.cdiv(width, BLOCK)](
        gate,
        factor,
        result,
        gate.stride(0),
        0 if factor is None else factor.stride(0),
        kind=None if clamp else activation,
        limit=float(clamp.limit) if clamp else None,
        slope=float(clamp.slope) if clamp else None,
        width=width,
        block=BLOCK,
    )
    return result


@triton.jit
def _activate(
    gate,
    factor,
    result,
    gate_stride,
    factor_stride,
    kind: tl.constexpr,
    limit: tl.constexpr,
    slope: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * block + tl.arange(0, block)
    inside = column < width
    x = tl.load(gate + row * gate_stride + column, inside, 0.0).to(tl.float32)
    if limit is None:
        x = activated(x, kind)
    else:
        x = tl.minimum(x, limit, tl.PropagateNan.ALL)
        x *= tl.sigmoid(slope * x)
    if factor is not None:
        other = tl.load(factor + row * factor_stride + column, inside, 0.0).to(tl.float32)
        if limit is not None:
            other = tl.clamp(other, -limit, limit, tl.PropagateNan.ALL) + 1
        x *= other
    tl.store(result + row * width + column, x, inside)


@triton.jit
def activated(x, kind: tl.constexpr):
    if kind == "silu":
        x *= tl.sigmoid(x)
    elif kind == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif kind == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(u)) / 2 is sigmoid(2 * u)
    elif kind == "relu":
        x = tl.maximum(x, 0.0, tl.PropagateNan.ALL)
    elif kind == "sigmoid":
        x = tl.sigmoid(x)
    else:
        tl.static_assert(kind == "identity")
    return x
