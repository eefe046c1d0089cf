# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"
"""Products with quantised matrices. Weights are unpacked on the chip, a tile at a time, and never written back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.torch.packing import BLOCK_INPUTS
from headrace.backends.torch.weights import PackedWeight

BLOCK_OUTPUTS = 64
ENOUGH_PROGRAMS = 512  # a few for each multiprocessor; a smaller product is also split along its inputs
MAX_SPLITS = 8


def packed_product(x: Tensor, weight: PackedWeight) -> Tensor:
    x = weight.arrange(x).contiguous()
    (rows, inputs), outputs = x.shape, len(weight.codes)
    block_rows = max(16, min(triton.next_power_of_2(rows), 256 // x.element_size()))  # within 99 KiB of shared memory
    tiles = triton.cdiv(rows, block_rows), triton.cdiv(outputs, BLOCK_OUTPUTS)
    blocks = triton.cdiv(inputs, BLOCK_INPUTS)
    splits = max(1, min(ENOUGH_PROGRAMS // (tiles[0] * tiles[1]), MAX_SPLITS, blocks))
    y = x.new_empty((splits, rows, outputs), dtype=x.dtype if splits == 1 else torch.float32)
    _packed_product[(*tiles, splits)](
        x,
        weight.codes,
        weight.scale,
        weight.offset,
        weight.bias,
        y,
        rows,
        inputs=inputs,
        outputs=outputs,
        row_bytes=weight.codes.shape[1],
        bits=weight.bits,
        zero=weight.zero,
        run=weight.run,
        block_rows=block_rows,
        block_outputs=BLOCK_OUTPUTS,
        block_inputs=BLOCK_INPUTS,
        num_warps=8 if block_rows > 64 else 4,
        num_stages=2 if block_rows * x.element_size() > 128 else 3,
    )
    return y[0] if splits == 1 else y.sum(0).to(x.dtype)


@triton.jit(do_not_specialize=["rows"])
def _packed_product(
    x,
    codes,
    scale,
    offset,
    bias,
    y,
    rows,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    row_bytes: tl.constexpr,
    bits: tl.constexpr,
    zero: tl.constexpr,
    run: tl.constexpr,
    block_rows: tl.constexpr,
    block_outputs: tl.constexpr,
    block_inputs: tl.constexpr,
):
    block_bytes: tl.constexpr = block_inputs * bits // 8
    runs: tl.constexpr = block_inputs // run
    row = (tl.program_id(0) * block_rows + tl.arange(0, block_rows)).to(tl.int64)[:, None]
    output = tl.program_id(1) * block_outputs + tl.arange(0, block_outputs)
    split, is_output = tl.program_id(2), output < outputs
    codes += output.to(tl.int64)[:, None] * row_bytes + tl.arange(0, block_bytes)[None, :]
    factors = tl.arange(0, runs)[None, :] * outputs + output[:, None]

    total = tl.zeros((block_rows, block_outputs), tl.float32)
    for block in range(split, tl.cdiv(inputs, block_inputs), tl.num_programs(2)):
        code = tl.load(codes + block * block_bytes, is_output[:, None], 0)
        if bits == 4:
            code = tl.interleave(code & 15, code >> 4)
        # These bits are the float 2 ** 23 + code. Converting an integer would run at a fraction of the rate.
        weight = (code.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + zero)
        at = factors + block * runs * outputs
        by_run = tl.reshape(weight, (block_outputs, runs, run))
        by_run *= tl.load(scale + at, is_output[:, None], 0.0).to(tl.float32)[:, :, None]
        if offset is not None:
            by_run -= tl.load(offset + at, is_output[:, None], 0.0).to(tl.float32)[:, :, None]
        weight = tl.reshape(by_run, (block_outputs, block_inputs))

        column = block * block_inputs + tl.arange(0, block_inputs)[None, :]
        activation = tl.load(x + row * inputs + column, (row < rows) & (column < inputs), 0.0)
        total = tl.dot(activation, tl.trans(weight.to(activation.dtype)), total, input_precision="ieee")

    if bias is not None:
        total += tl.load(bias + output, is_output & (split == 0), 0.0).to(tl.float32)[None, :]
    tl.store(y + (split * rows + row) * outputs + output[None, :], total, (row < rows) & is_output[None, :])
