# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"
"""The short causal convolution, which carries a few past inputs from one slot to the next."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.torch.batch import Move
from headrace.backends.torch.kernels import Activation
from headrace.backends.torch.kernels.activations import activated

BLOCK_ROWS = 16
BLOCK_CHANNELS = 128
MOVE_FIELDS = tl.constexpr(len(Move._fields))


def convolve(x: Tensor, taps: Tensor, past: Tensor, moves: Tensor, activation: Activation) -> Tensor:
    channels, width = taps.shape
    result = x.new_zeros(x.shape, dtype=torch.float32)
    _convolve[len(moves), triton.cdiv(channels, BLOCK_CHANNELS)](
        x,
        taps,
        past,
        result,
        moves,
        x.stride(0),
        activation=activation,
        channels=channels,
        width=width,
        kept=past.shape[1],
        kept_block=triton.next_power_of_2(max(past.shape[1], 1)),
        block_rows=BLOCK_ROWS,
        block_channels=BLOCK_CHANNELS,
    )
    return result


@triton.jit
def read_move(moves):
    """The fields of this program's `Move`."""
    move = moves + tl.program_id(0) * MOVE_FIELDS
    first_row = tl.load(move).to(tl.int64)
    source = tl.load(move + 3).to(tl.int64)
    target = tl.load(move + 4).to(tl.int64)
    return first_row, tl.load(move + 1), tl.load(move + 2), source, target, tl.load(move + 5)


@triton.jit(do_not_specialize=["moves"])
def _convolve(
    x,
    taps,
    past,
    result,
    moves,
    row_stride,
    activation: tl.constexpr,
    channels: tl.constexpr,
    width: tl.constexpr,
    kept: tl.constexpr,
    kept_block: tl.constexpr,
    block_rows: tl.constexpr,
    block_channels: tl.constexpr,
):
    """A program has some channels of a whole chunk, so it alone reads and writes them in the slots."""
    first_row, rows, drafted, source, target, accepted = read_move(moves)
    if rows <= 0:
        return

    channel = tl.program_id(1) * block_channels + tl.arange(0, block_channels)[None, :]
    is_channel = channel < channels
    has_past = is_channel & (source >= 0)
    # Both point at the chunk's first token.
    own = x + first_row * row_stride + channel
    before = past + (source * kept + accepted + width - 1) * channels + channel
    for first in range(0, rows, block_rows):
        token = first + tl.arange(0, block_rows)[:, None]
        total = tl.zeros((block_rows, block_channels), tl.float32)
        for tap in tl.static_range(width):
            inputs = _inputs(own, before, token + tap - (width - 1), rows, row_stride, channels, is_channel, has_past)
            total += inputs * tl.load(taps + channel * width + tap, is_channel, 0.0)
        at = (first_row + token) * channels + channel
        tl.store(result + at, activated(total, activation), is_channel & (token < rows))

    place = tl.arange(0, kept_block)[:, None]
    last = _inputs(own, before, rows - drafted - (width - 1) + place, rows, row_stride, channels, is_channel, has_past)
    tl.debug_barrier()  # the target may be the source
    tl.store(past + (target * kept + place) * channels + channel, last, is_channel & (place < width - 1 + drafted))


@triton.jit
def _inputs(own, before, token, rows, row_stride, channels: tl.constexpr, is_channel, has_past):
    """Of some tokens, counted from the chunk's first."""
    fresh = tl.load(own + token * row_stride, is_channel & (token >= 0) & (token < rows), 0.0)
    return fresh.to(tl.float32) + tl.load(before + token * channels, has_past & (token < 0), 0.0)
