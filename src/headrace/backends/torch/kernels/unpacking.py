# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"
"""From a quantised matrix's codes to its weights, on the chip."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.torch.weights import PackedWeight


class Packed(NamedTuple):
    """A `PackedWeight`, as one argument of a kernel, which spreads it into `unpack`."""

    codes: Tensor
    table: Tensor | None  # four entries to an int32
    scale: Tensor
    scale_values: Tensor | None
    row_scale: Tensor | None
    offset: Tensor | None
    outputs: int
    row_bytes: int

    @classmethod
    def of(cls, weight: PackedWeight) -> "Packed":
        table = None if weight.table is None else weight.table.view(torch.int32)
        tensors = (weight.codes, table, weight.scale, weight.scale_values, weight.row_scale, weight.offset)
        return cls(*tensors, weight.outputs, weight.codes.shape[1])


@triton.jit
def unpack(
    codes,
    table,
    scale,
    scale_values,
    row_scale,
    offset,
    outputs,
    row_bytes,
    output,
    is_output,
    block,
    bits: tl.constexpr,
    zero: tl.constexpr,
    run: tl.constexpr,
    block_inputs: tl.constexpr,
    dtype: tl.constexpr,
):
    """The weights of some outputs for one block of inputs, in `dtype`: [outputs, block_inputs]."""
    block_outputs: tl.constexpr = output.shape[0]
    block_bytes: tl.constexpr = block_inputs * bits // 8
    runs: tl.constexpr = block_inputs // run
    byte = block * block_bytes + tl.arange(0, block_bytes)
    row = codes + output.to(tl.int64)[:, None] * row_bytes
    code = tl.load(row + byte[None, :], is_output[:, None], 0)
    if bits == 4:
        code = tl.interleave(code & 15, code >> 4)
    if table is not None:
        code = _look_up(table, code.to(tl.int32))
    code = tl.reshape(code, (block_outputs, runs, run))
    at = (block * runs + tl.arange(0, runs))[None, :] * outputs + output[:, None]
    factor = tl.load(scale + at, is_output[:, None], 0)
    if scale_values is not None:
        factor = tl.load(scale_values + factor.to(tl.int32))
        factor *= tl.load(row_scale + output, is_output, 0.0)[:, None]
    factor = factor[:, :, None]

    # A code is put into the mantissa of a power of two. Converting an integer would run at a fraction of the rate.
    if dtype == tl.float16 and factor.dtype == tl.float16 and offset is None:
        # This rounds once, as float32 would, and the chip does two at a time.
        shifted = (code.to(tl.int16) | 0x6400).to(tl.float16, bitcast=True)
        weight = (shifted - (2.0**10 + zero)) * factor
    else:
        shifted = (code.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
        weight = (shifted - (2.0**23 + zero)) * factor.to(tl.float32)
        if offset is not None:
            weight -= tl.load(offset + at, is_output[:, None], 0.0).to(tl.float32)[:, :, None]
    return tl.reshape(weight.to(dtype), (block_outputs, block_inputs))


@triton.jit
def _look_up(table, code):
    """In registers: a load for each code would be staged through shared memory, which has no room for it."""
    is_odd_word = (code & 4) != 0
    low = tl.where(is_odd_word, tl.load(table + 1), tl.load(table))
    high = tl.where(is_odd_word, tl.load(table + 3), tl.load(table + 2))
    return (tl.where(code >= 8, high, low) >> (8 * (code & 3))) & 255
