# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"
"""Paged attention over the tiles that batch.py plans: prompts, streams and shared prefixes in one launch."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.torch.batch import PAGE_SIZE, Batch, Tile, tile_rows

LEAST_SCORE = tl.constexpr(-1e30)  # finite, so that a row that sees nothing of a tile gets weights of 0, not NaN


class Launch(NamedTuple):
    warps: int = 4
    stages: int = 3


def attend(queries: Tensor, cache: Tensor, batch: Batch, window: int | None, launch: Launch | None = None) -> Tensor:
    rows, heads, head_size = queries.shape
    kv_heads = cache.shape[2]
    parts = batch.max_parts
    group = heads // kv_heads
    size_block = max(triton.next_power_of_2(head_size), 16)
    if launch is None:
        head_bytes = size_block * queries.element_size()
        launch = Launch() if head_bytes <= 256 else Launch(stages=1)  # within 99 KiB of shared memory
    # For each part of a query's softmax: the highest score, the sum of the weights, and the weighted sum of the values.
    peaks = queries.new_empty((parts, rows, heads), dtype=torch.float32)
    totals = torch.empty_like(peaks)
    sums = queries.new_empty((parts, rows, heads, head_size), dtype=torch.float32)
    _attend_tile[len(batch.tiles), kv_heads](
        queries,
        cache[0],
        cache[1],
        peaks,
        totals,
        sums,
        batch.tiles,
        batch.positions,
        batch.tables,
        batch.pages,
        rows,
        math.log2(math.e) / math.sqrt(head_size),
        window=window,
        tile_fields=len(Tile._fields),
        kv_heads=kv_heads,
        group=group,
        lanes=triton.next_power_of_2(tile_rows(heads, kv_heads) * group),
        size=head_size,
        size_block=size_block,
        page_size=PAGE_SIZE,
        num_warps=launch.warps,
        num_stages=launch.stages,
    )
    mixed = torch.empty_like(queries)
    _merge_parts[rows, kv_heads](
        peaks,
        totals,
        sums,
        mixed,
        batch.parts,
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
    window: tl.constexpr,
    tile_fields: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    lanes: tl.constexpr,
    size: tl.constexpr,
    size_block: tl.constexpr,
    page_size: tl.constexpr,
):
    """A lane is one query head of one row. Each page of one key head is read once, for all the lanes."""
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
    slot = tl.arange(0, page_size)
    is_lane = lane < row_count * group
    is_channel = channel < size
    row = first_row + lane // group
    head = (row.to(tl.int64) * kv_heads + kv_head) * group + lane % group
    query = tl.load(queries + head[:, None] * size + channel, is_lane[:, None] & is_channel, 0.0)
    position = tl.load(positions + row, is_lane, stop)
    if window is not None:
        start = tl.maximum(start, tl.min(position) - window + 1)
    table = pages + tl.load(tables + first_row)

    peak = tl.full((lanes,), LEAST_SCORE, tl.float32)
    total = tl.zeros((lanes,), tl.float32)
    weighted = tl.zeros((lanes, size_block), tl.float32)
    for index in range(start // page_size, tl.cdiv(stop, page_size)):
        page = tl.load(table + index).to(tl.int64)
        at = (page * kv_heads + kv_head) * page_size * size + (slot[:, None] * size + channel)
        key_position = index * page_size + slot
        written = (key_position < stop)[:, None] & is_channel  # the rest of a page may hold anything, NaN too
        key = tl.load(keys + at, written, 0.0)
        value = tl.load(values + at, written, 0.0)

        distance = position[:, None] - key_position[None, :]
        visible = distance >= 0
        if window is not None:
            visible &= distance < window
        score = tl.where(visible, tl.dot(query, tl.trans(key), input_precision="ieee") * score_scale, -float("inf"))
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

    peak = tl.full((group_block, 1), LEAST_SCORE, tl.float32)
    total = tl.zeros((group_block, 1), tl.float32)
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
