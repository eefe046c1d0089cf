# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"
"""Products with quantised matrices. Each weight is unpacked once, however many rows there are.

A few rows make one tile, which meets the weights as they are unpacked on the chip. For more rows, the matrix is
unpacked into memory, and cuBLAS multiplies.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.torch.kernels.unpacking import Packed, unpack
from headrace.backends.torch.packing import BLOCK_INPUTS
from headrace.backends.torch.weights import PackedWeight

MAX_TILE_ROWS = {2: 192, 4: 32}  # by the bytes of an activation; within 99 KiB of shared memory
LEAST_ROWS = 16  # of an operand of tl.dot
MAX_SPLITS = 8
SLAB_BYTES = 256 << 20  # unpacked at a time
SLAB_ALIGNMENT = 128  # outputs; cuBLAS is slower on columns that are not aligned
UNPACK_OUTPUTS = 32
SUM_BLOCK = 1024


class Blocks(NamedTuple):
    """How a product on the chip is launched."""

    outputs: int  # of one program
    warps: int
    stages: int
    programs: int  # a product with fewer is also split along its inputs


FEW_ROWS = Blocks(outputs=64, warps=4, stages=3, programs=512)  # bound by memory, so several to a multiprocessor
MANY_ROWS = Blocks(outputs=128, warps=8, stages=2, programs=128)


def packed_product(x: Tensor, weight: PackedWeight) -> Tensor:
    if len(x) > MAX_TILE_ROWS[x.element_size()]:
        return product_by_cublas(x, weight)
    return product_on_chip(x, weight, FEW_ROWS if len(x) <= 64 else MANY_ROWS)


def tile_parts(rows: int) -> tuple[int, int]:
    """Blocks must be powers of two, so a tile is one or two of them: 160 rows are 128 and 32, not 256."""
    whole = max(triton.next_power_of_2(rows), LEAST_ROWS)
    first = whole // 2
    second = max(triton.next_power_of_2(max(rows - first, 1)), LEAST_ROWS)
    return (first, second) if second < first else (whole, 0)


def product_on_chip(x: Tensor, weight: PackedWeight, blocks: Blocks) -> Tensor:
    x = weight.arrange(x).contiguous()
    rows, inputs = x.shape
    outputs = weight.outputs
    first_rows, second_rows = tile_parts(rows)
    tiles = triton.cdiv(outputs, blocks.outputs)
    splits = max(1, min(blocks.programs // tiles, MAX_SPLITS, triton.cdiv(inputs, BLOCK_INPUTS)))
    y = x.new_empty((rows, outputs))
    sums = y if splits == 1 else x.new_empty((splits, rows, outputs), dtype=torch.float32)
    _packed_product[tiles, splits](
        x,
        Packed.of(weight),
        weight.bias if splits == 1 else None,
        sums,
        rows,
        inputs,
        outputs,
        bits=weight.bits,
        zero=weight.zero,
        run=weight.run,
        first_rows=first_rows,
        second_rows=second_rows,
        block_outputs=blocks.outputs,
        block_inputs=BLOCK_INPUTS,
        num_warps=blocks.warps,
        num_stages=blocks.stages,
    )
    if splits > 1:
        _sum_splits[rows, triton.cdiv(outputs, SUM_BLOCK)](sums, weight.bias, y, splits, outputs, SUM_BLOCK)
    return y


def product_by_cublas(x: Tensor, weight: PackedWeight) -> Tensor:
    x = weight.arrange(x)
    rows, inputs = x.shape
    outputs = weight.outputs
    slab_blocks = max(SLAB_BYTES // (SLAB_ALIGNMENT * inputs * x.element_size()), 1)
    slab_outputs = min(slab_blocks * SLAB_ALIGNMENT, outputs)
    slab = x.new_empty((slab_outputs, inputs))
    y = x.new_empty((rows, outputs))
    for first in range(0, outputs, slab_outputs):
        count = min(slab_outputs, outputs - first)
        _unpack_slab[triton.cdiv(inputs, BLOCK_INPUTS), triton.cdiv(count, UNPACK_OUTPUTS)](
            Packed.of(weight),
            slab,
            first,
            count,
            inputs,
            bits=weight.bits,
            zero=weight.zero,
            run=weight.run,
            block_outputs=UNPACK_OUTPUTS,
            block_inputs=BLOCK_INPUTS,
        )
        torch.mm(x, slab[:count].T, out=y[:, first : first + count])
    return y if weight.bias is None else y.add_(weight.bias)


# Sizes are not constants, so that all the matrices of a model share a compiled kernel.
@triton.jit(do_not_specialize=["rows"])
def _packed_product(
    x,
    packed,
    bias,
    y,
    rows,
    inputs,
    outputs,
    bits: tl.constexpr,
    zero: tl.constexpr,
    run: tl.constexpr,
    first_rows: tl.constexpr,
    second_rows: tl.constexpr,
    block_outputs: tl.constexpr,
    block_inputs: tl.constexpr,
):
    """Computes the transpose, as Hopper takes only the left operand of tl.dot from registers."""
    output = tl.program_id(0) * block_outputs + tl.arange(0, block_outputs)
    is_output = output < outputs
    split = tl.program_id(1)
    dtype: tl.constexpr = x.dtype.element_ty

    first_row = tl.arange(0, first_rows)
    first_total = tl.zeros((block_outputs, first_rows), tl.float32)
    if second_rows > 0:
        second_row = first_rows + tl.arange(0, second_rows)
        second_total = tl.zeros((block_outputs, second_rows), tl.float32)
    for block in range(split, tl.cdiv(inputs, block_inputs), tl.num_programs(1)):
        weight = unpack(*packed, output, is_output, block, bits, zero, run, block_inputs, dtype)
        column = block * block_inputs + tl.arange(0, block_inputs)
        first_total = multiply(weight, x, first_row, column, rows, inputs, first_total)
        if second_rows > 0:
            second_total = multiply(weight, x, second_row, column, rows, inputs, second_total)

    y += split.to(tl.int64) * rows * outputs
    store_transposed(y, first_total, bias, first_row, output, rows, outputs)
    if second_rows > 0:
        store_transposed(y, second_total, bias, second_row, output, rows, outputs)


@triton.jit
def multiply(weight, x, row, column, rows, inputs, total):
    inside = (row < rows)[:, None] & (column < inputs)[None, :]
    activation = tl.load(x + row[:, None] * inputs + column[None, :], inside, 0.0)
    return tl.dot(weight, tl.trans(activation), total, input_precision="ieee")


@triton.jit
def store_transposed(y, total, bias, row, output, rows, outputs):
    """`total` is [outputs, rows]."""
    is_output = output < outputs
    if bias is not None:
        total += tl.load(bias + output, is_output, 0.0).to(tl.float32)[:, None]
    tl.store(y + row[None, :] * outputs + output[:, None], total, is_output[:, None] & (row < rows)[None, :])


@triton.jit(do_not_specialize=["splits"])
def _sum_splits(sums, bias, y, splits, outputs, block: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    rows = tl.num_programs(0)
    output = tl.program_id(1) * block + tl.arange(0, block)
    is_output = output < outputs
    total = tl.zeros((block,), tl.float32)
    for split in range(splits):
        total += tl.load(sums + (split * rows + row) * outputs + output, is_output, 0.0)
    if bias is not None:
        total += tl.load(bias + output, is_output, 0.0).to(tl.float32)
    tl.store(y + row * outputs + output, total, is_output)


@triton.jit
def _unpack_slab(
    packed,
    slab,
    first,
    count,
    inputs,
    bits: tl.constexpr,
    zero: tl.constexpr,
    run: tl.constexpr,
    block_outputs: tl.constexpr,
    block_inputs: tl.constexpr,
):
    """Writes `count` outputs, from `first` on, to `slab`."""
    block = tl.program_id(0)
    place = tl.program_id(1) * block_outputs + tl.arange(0, block_outputs)
    is_output = place < count
    dtype: tl.constexpr = slab.dtype.element_ty
    weight = unpack(*packed, first + place, is_output, block, bits, zero, run, block_inputs, dtype)
    column = block * block_inputs + tl.arange(0, block_inputs)[None, :]
    tl.store(slab + place[:, None] * inputs + column, weight, is_output[:, None] & (column < inputs))
