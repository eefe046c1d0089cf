# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"
"""The gated delta rule, token by token. A program keeps some columns of one head's state in registers."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.torch.caches import DeltaStates
from headrace.backends.torch.kernels import UNIT_LENGTH_EPS, DeltaRule
from headrace.backends.torch.kernels.convolution import read_move

BLOCK_COLUMNS = 32
COPY_BLOCK = 1024
EPS = tl.constexpr(UNIT_LENGTH_EPS)


def delta_rule(inputs: Tensor, rule: DeltaRule, states: DeltaStates, moves: Tensor) -> Tensor:
    _, heads, key_size, value_size = states.matrices.shape
    _, max_draft, width = states.drafts.shape
    result = inputs.new_zeros((len(inputs), heads * value_size))
    _delta_rule[len(moves), heads, triton.cdiv(value_size, BLOCK_COLUMNS)](
        inputs,
        rule.decay_rates,
        rule.key_head_of,
        states.matrices,
        states.drafts if max_draft else None,
        result,
        moves,
        key_size**-0.5,
        width=width,
        max_draft=max_draft,
        heads=heads,
        key_heads=rule.key_heads,
        key_size=key_size,
        value_size=value_size,
        key_block=triton.next_power_of_2(key_size),
        block_columns=BLOCK_COLUMNS,
    )
    if max_draft:  # in a launch of its own, as many programs read the old drafts that these may replace
        grid = (len(moves), triton.cdiv(width, COPY_BLOCK))
        _keep_drafts[grid](inputs, states.drafts, moves, width, max_draft, COPY_BLOCK)
    return result


@triton.jit(do_not_specialize=["moves"])
def _delta_rule(
    inputs,
    decay_rates,
    key_head_of,
    matrices,
    drafts,
    result,
    moves,
    query_scale,
    width: tl.constexpr,
    max_draft: tl.constexpr,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    key_block: tl.constexpr,
    block_columns: tl.constexpr,
):
    first_row, rows, drafted, source, target, accepted = read_move(moves)
    if rows <= 0:
        return

    head = tl.program_id(1)
    channel = tl.arange(0, key_block)
    column = tl.program_id(2) * block_columns + tl.arange(0, block_columns)
    is_channel = channel < key_size
    is_column = column < value_size
    rate = tl.load(decay_rates + head)
    # Where this program's numbers are in a row of inputs.
    query_at = tl.load(key_head_of + head) * key_size + channel
    key_at = key_heads * key_size + query_at
    value_at = 2 * key_heads * key_size + head * value_size + column
    decay_at = width - 2 * heads + head

    slot_size: tl.constexpr = heads * key_size * value_size
    cell = (head * key_size + channel[:, None]) * value_size + column[None, :]
    is_cell = is_channel[:, None] & is_column[None, :]
    state = tl.load(matrices + source * slot_size + cell, is_cell & (source >= 0), 0.0)
    if drafts is not None:
        for draft in range(accepted):
            kept = drafts + (source * max_draft + draft) * width
            state = _advance(state, kept + key_at, kept + value_at, kept + decay_at, is_channel, is_column, rate, heads)
    for token in range(rows):
        row = inputs + (first_row + token) * width
        state = _advance(state, row + key_at, row + value_at, row + decay_at, is_channel, is_column, rate, heads)
        query = _unit(row + query_at, is_channel) * query_scale
        read = tl.sum(query[:, None] * state, 0)
        tl.store(result + ((first_row + token) * heads + head) * value_size + column, read, is_column)
        if token == rows - drafted - 1:
            tl.store(matrices + target * slot_size + cell, state, is_cell)


@triton.jit
def _advance(state, key_at, value_at, decay_at, is_channel, is_column, rate, heads: tl.constexpr):
    decay = tl.load(decay_at)
    softplus = tl.maximum(decay, 0.0) + tl.log(1 + tl.exp(-tl.abs(decay)))
    state *= tl.exp(-rate * softplus)
    key = _unit(key_at, is_channel)[:, None]
    error = tl.load(value_at, is_column, 0.0) - tl.sum(key * state, 0)
    strength = tl.sigmoid(tl.load(decay_at + heads))
    return state + key * (strength * error)[None, :]


@triton.jit
def _unit(at, is_channel):
    x = tl.load(at, is_channel, 0.0)
    return x * tl.rsqrt(tl.sum(x * x) + EPS)


@triton.jit(do_not_specialize=["moves"])
def _keep_drafts(inputs, drafts, moves, width: tl.constexpr, max_draft: tl.constexpr, block: tl.constexpr):
    first_row, rows, drafted, _, target, _ = read_move(moves)
    column = tl.program_id(1) * block + tl.arange(0, block)
    for draft in range(drafted):
        values = tl.load(inputs + (first_row + rows - drafted + draft) * width + column, column < width)
        tl.store(drafts + (target * max_draft + draft) * width + column, values, column < width)
