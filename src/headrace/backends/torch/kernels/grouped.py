# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"
"""Products in which each group of rows has a matrix of its own. Only the device knows how large the groups are."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from headrace.backends.torch.kernels.product import LEAST_ROWS, multiply, store_transposed
from headrace.backends.torch.kernels.unpacking import Packed, unpack
from headrace.backends.torch.packing import BLOCK_INPUTS
from headrace.backends.torch.weights import DenseWeight, PackedWeight, Weight

MOST_ROWS = {2: 64, 4: 32}  # of a tile, by the bytes of an activation
BLOCK_OUTPUTS = 64
MIX_BLOCK = 1024


def grouped_product(x: Tensor, weight: Weight, ends: Tensor) -> Tensor:
    if isinstance(weight, DenseWeight) and _suits_pytorch(weight, len(ends)):
        return product_by_pytorch(x, weight, ends)
    return product_by_tiles(x, weight, ends)


def product_by_pytorch(x: Tensor, weight: DenseWeight, ends: Tensor) -> Tensor:
    return functional.grouped_mm(x, weight.values.view(len(ends), -1, x.shape[1]).mT, offs=ends)


def product_by_tiles(x: Tensor, weight: Weight, ends: Tensor) -> Tensor:
    packed = weight if isinstance(weight, PackedWeight) else None
    if packed:
        x = packed.arrange(x, ends)
    rows, inputs = x.shape
    groups = len(ends)
    outputs = weight.outputs // groups
    has_few_rows = rows <= LEAST_ROWS * groups
    block_rows = LEAST_ROWS if has_few_rows else MOST_ROWS[x.element_size()]
    most_tiles = min(rows // block_rows + groups, rows)
    y = x.new_empty((rows, outputs))
    _grouped_product[most_tiles, triton.cdiv(outputs, BLOCK_OUTPUTS)](
        x,
        weight.values if isinstance(weight, DenseWeight) else None,
        Packed.of(packed) if packed else None,
        weight.bias,
        ends,
        y,
        inputs,
        outputs,
        bits=packed and packed.bits,
        zero=packed and packed.zero,
        run=packed and packed.run,
        groups=groups,
        group_block=triton.next_power_of_2(groups),
        block_rows=block_rows,
        block_outputs=BLOCK_OUTPUTS,
        block_inputs=BLOCK_INPUTS,
        num_stages=3 if has_few_rows and x.element_size() == 2 else 2,  # within 99 KiB of shared memory
    )
    return y


def mix_rows(x: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    rows, choices = places.shape
    width = x.shape[1]
    mixed = x.new_empty((rows, width))
    _mix_rows[rows, triton.cdiv(width, MIX_BLOCK)](x, places, weights, mixed, choices, width, MIX_BLOCK)
    return mixed


def _suits_pytorch(weight: DenseWeight, groups: int) -> bool:
    """Its kernel is for bfloat16 on Hopper. Elsewhere it may read the groups' ends on the host, which no graph can."""
    values = weight.values
    if not values.is_cuda or values.dtype != torch.bfloat16 or weight.bias is not None:
        return False
    is_aligned = values.shape[1] % 8 == 0 and weight.outputs // groups % 8 == 0
    return is_aligned and torch.cuda.get_device_capability(values.device)[0] == 9


@triton.jit
def _grouped_product(
    x,
    dense,
    packed,
    bias,
    ends,
    y,
    inputs,
    outputs,
    bits: tl.constexpr,
    zero: tl.constexpr,
    run: tl.constexpr,
    groups: tl.constexpr,
    group_block: tl.constexpr,
    block_rows: tl.constexpr,
    block_outputs: tl.constexpr,
    block_inputs: tl.constexpr,
):
    """Each group's rows are cut into tiles, and a program finds its own by counting them."""
    each = tl.arange(0, group_block)
    stops = tl.load(ends + each, each < groups, 0)
    starts = tl.load(ends + each - 1, (each > 0) & (each < groups), 0)
    tiles = tl.cdiv(stops - starts, block_rows)
    tile_ends = tl.cumsum(tiles, 0)
    tile = tl.program_id(0)
    group = tl.sum(tl.where(tile_ends <= tile, 1, 0))
    if group >= groups:
        return

    first_row = tl.sum(tl.where(each == group, starts + (tile - tile_ends + tiles) * block_rows, 0))
    stop = tl.load(ends + group)
    row = first_row.to(tl.int64) + tl.arange(0, block_rows)
    output = tl.program_id(1) * block_outputs + tl.arange(0, block_outputs)
    is_output = output < outputs
    stacked = group * outputs + output
    total = tl.zeros((block_outputs, block_rows), tl.float32)
    for block in range(tl.cdiv(inputs, block_inputs)):
        column = block * block_inputs + tl.arange(0, block_inputs)
        if dense is None:
            weight = unpack(*packed, stacked, is_output, block, bits, zero, run, block_inputs, x.dtype.element_ty)
        else:
            at = stacked.to(tl.int64)[:, None] * inputs + column[None, :]
            weight = tl.load(dense + at, is_output[:, None] & (column < inputs)[None, :], 0.0)
        total = multiply(weight, x, row, column, stop, inputs, total)
    if bias is not None:
        bias += group * outputs
    store_transposed(y, total, bias, row, output, stop, outputs)


@triton.jit
def _mix_rows(x, places, weights, mixed, choices: tl.constexpr, width: tl.constexpr, block: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * block + tl.arange(0, block)
    inside = column < width
    total = tl.zeros((block,), tl.float32)
    for choice in tl.static_range(choices):
        place = tl.load(places + row * choices + choice)
        weight = tl.load(weights + row * choices + choice)
        total += weight * tl.load(x + place * width + column, inside, 0.0).to(tl.float32)
    tl.store(mixed + row * width + column, total, inside)
