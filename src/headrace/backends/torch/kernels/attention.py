# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"
"""Paged attention over the tiles that tiles.py plans: prompts, streams and shared prefixes in one launch."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.torch.batch import Tiles
from headrace.backends.torch.kernels import Scoring
from headrace.backends.torch.tiles import PAGE_SIZE, Tile, tile_rows

LEAST_SCORE = tl.constexpr(-1e30)  # finite, so that a row that sees nothing of a tile gets weights of 0, not NaN
LOG2_E = tl.constexpr(math.log2(math.e))  # scores are multiplied by it, so that exp2 serves for exp


class Launch(NamedTuple):
    warps: int = 4
    stages: int = 3
    keys: int = PAGE_SIZE  # read at a time

    @classmethod
    def for_heads(cls, head_bytes: int) -> "Launch":
        """Within 99 KiB of shared memory, and with enough threads to keep the sums in registers."""
        if head_bytes <= 256:
            return cls()
        if head_bytes <= 512:
            return cls(warps=8, stages=2)
        return cls(warps=8, stages=1, keys=PAGE_SIZE // 2)


def attend(queries: Tensor, cache: Tensor, tiles: Tiles, scoring: Scoring, launch: Launch | None = None) -> Tensor:
    rows, heads, head_size = queries.shape
    kv_heads = cache.shape[2]
    parts = tiles.max_parts
    group = heads // kv_heads
    size_block = max(triton.next_power_of_2(head_size), 16)
    launch = launch or Launch.for_heads(size_block * queries.element_size())
    bias = scoring.distance_bias
    # For each part of a query's softmax: the highest score, the sum of the weights, and the weighted sum of the values.
    peaks = queries.new_empty((parts, rows, heads), dtype=torch.float32)
    totals = torch.empty_like(peaks)
    sums = queries.new_empty((parts, rows, heads, head_size), dtype=torch.float32)
    _attend_tile[len(tiles.tiles), kv_heads](
        queries,
        cache[0],
        cache[1],
        peaks,
        totals,
        sums,
        tiles.tiles,
        tiles.positions,
        tiles.tables,
        tiles.pages,
        rows,
        scoring.scale * LOG2_E.value,
        scoring.cap * LOG2_E.value if scoring.cap else None,
        bias,
        reach=0 if bias is None else bias.shape[1] // 2,
        causal=scoring.causal,
        window=scoring.window,
        tile_fields=len(Tile._fields),
        kv_heads=kv_heads,
        group=group,
        lanes=triton.next_power_of_2(tile_rows(heads, kv_heads, head_size * queries.element_size()) * group),
        size=head_size,
        size_block=size_block,
        page_size=PAGE_SIZE,
        block_keys=launch.keys,
        num_warps=launch.warps,
        num_stages=launch.stages,
    )
    mixed = torch.empty_like(queries)
    _merge_parts[rows, kv_heads](
        peaks,
        totals,
        sums,
        mixed,
        scoring.sinks,
        tiles.parts,
        rows,
        heads,
        group,
        triton.next_power_of_2(group),
        head_size,
        size_block,
    )
    return mixed.flatten(1)


@triton.jit(do_not_specialize=["tiles", "positions", "tables", "pages", "rows"])  # these change from step to step
def _attend_tile(
    queries,
    keys,
    values,
    peaks,
    totals,
    sums,
    tiles,
    positions,
    tables,
    pages,
    rows,
    score_scale,
    score_cap,
    distance_bias,
    reach: tl.constexpr,
    causal: tl.constexpr,
    window: tl.constexpr,
    tile_fields: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    lanes: tl.constexpr,
    size: tl.constexpr,
    size_block: tl.constexpr,
    page_size: tl.constexpr,
    block_keys: tl.constexpr,
):
    """A lane is one query head of one row. Each key of one key head is read once, for all the lanes."""
    tile = tiles + tl.program_id(0) * tile_fields
    kv_head = tl.program_id(1)
    first_row = tl.load(tile)
    row_count = tl.load(tile + 1)
    start = tl.load(tile + 2)
    stop = tl.load(tile + 3)
    part = tl.load(tile + 4)
    if row_count <= 0:
        return

    lane = tl.arange(0, lanes)
    channel = tl.arange(0, size_block)[None, :]
    slot = tl.arange(0, block_keys)
    is_lane = lane < row_count * group
    is_channel = channel < size
    row = first_row + lane // group
    head = (row.to(tl.int64) * kv_heads + kv_head) * group + lane % group
    query = tl.load(queries + head[:, None] * size + channel, is_lane[:, None] & is_channel, 0.0)
    position = tl.load(positions + row, is_lane, stop)
    table = pages + tl.load(tables + first_row)

    peak = tl.full((lanes,), LEAST_SCORE, tl.float32)
    total = tl.zeros((lanes,), tl.float32)
    weighted = tl.zeros((lanes, size_block), tl.float32)
    for block in range(start // block_keys, tl.cdiv(stop, block_keys)):
        first_key = block * block_keys
        page = tl.load(table + first_key // page_size).to(tl.int64)
        first_slot = (page * kv_heads + kv_head) * page_size + first_key % page_size
        at = first_slot * size + (slot[:, None] * size + channel)
        key_position = first_key + slot
        is_key = (key_position >= start) & (key_position < stop)  # the rest of a page may hold anything, NaN too
        key = tl.load(keys + at, is_key[:, None] & is_channel, 0.0)
        value = tl.load(values + at, is_key[:, None] & is_channel, 0.0)

        score = tl.dot(query, tl.trans(key), input_precision="ieee") * score_scale
        if score_cap is not None:
            score = score_cap * (2 * tl.sigmoid(2 * score / score_cap) - 1)  # its tanh
        distance = key_position[None, :] - position[:, None]
        if distance_bias is not None:
            own_bias = distance_bias + (kv_head * group + lane % group)[:, None] * (2 * reach + 1) + reach
            score += tl.load(own_bias + tl.minimum(tl.maximum(distance, -reach), reach)) * LOG2_E
        visible = is_key[None, :]
        if causal:
            visible = visible & (distance <= 0)
        if window is not None:
            visible = visible & (tl.abs(distance) < window)
        score = tl.where(visible, score, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(score, 1))
        weight = tl.exp2(score - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weight, 1)
        weighted = tl.dot(weight.to(value.dtype), value, weighted * fade[:, None], input_precision="ieee")
        peak = new_peak

    result = part.to(tl.int64) * rows * kv_heads * group + head
    tl.store(peaks + result, peak, is_lane)
    tl.store(totals + result, total, is_lane)
    tl.store(sums + result[:, None] * size + channel, weighted, is_lane[:, None] & is_channel)


@triton.jit(do_not_specialize=["parts", "rows"])
def _merge_parts(
    peaks,
    totals,
    sums,
    mixed,
    sinks,
    parts,
    rows,
    heads: tl.constexpr,
    group: tl.constexpr,
    group_block: tl.constexpr,
    size: tl.constexpr,
    size_block: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    member = tl.arange(0, group_block)[:, None]
    channel = tl.arange(0, size_block)[None, :]
    is_head = member < group
    inside = is_head & (channel < size)
    head = row * heads + tl.program_id(1) * group + member

    if sinks is None:
        peak = tl.full((group_block, 1), LEAST_SCORE, tl.float32)
        total = tl.zeros((group_block, 1), tl.float32)
    else:
        peak = tl.load(sinks + tl.program_id(1) * group + member, is_head, 0.0) * LOG2_E
        total = tl.full((group_block, 1), 1.0, tl.float32)
    weighted = tl.zeros((group_block, size_block), tl.float32)
    for part in range(tl.load(parts + row)):
        at = part * rows * heads + head
        part_peak = tl.load(peaks + at, is_head, 0.0)
        new_peak = tl.maximum(peak, part_peak)
        fade = tl.exp2(peak - new_peak)
        share = tl.exp2(part_peak - new_peak)
        total = total * fade + tl.load(totals + at, is_head, 0.0) * share
        weighted = weighted * fade + tl.load(sums + at * size + channel, inside, 0.0) * share
        peak = new_peak
    tl.store(mixed + head * size + channel, weighted / tl.where(total == 0, 1.0, total), inside)
