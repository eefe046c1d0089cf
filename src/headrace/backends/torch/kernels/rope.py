# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"
"""The heads' norms, RoPE, and the write to the KV cache, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.torch.batch import Tiles
from headrace.backends.torch.kernels import HeadNorms, Heads
from headrace.backends.torch.kernels.norms import norm_fields
from headrace.backends.torch.tiles import PAGE_SIZE


def rotate_and_store(
    heads: Heads, norms: HeadNorms, turns: Tensor | None, growth: Tensor | None, cache: Tensor, tiles: Tiles
) -> Tensor:
    _, _, kv_heads, _, head_size = cache.shape
    rows, width = heads.queries.shape
    group = width // head_size // kv_heads
    rotated = cache.new_empty((rows, kv_heads * group, head_size))
    _rotate_and_store[rows, kv_heads](
        *heads,
        heads.queries.stride(0),
        *map(norm_fields, norms),
        turns,
        growth,
        rotated,
        cache[0],
        cache[1],
        tiles.positions,
        tiles.tables,
        tiles.pages,
        kv_heads=kv_heads,
        group=group,
        group_block=triton.next_power_of_2(group),
        size=head_size,
        size_block=triton.next_power_of_2(head_size),
        pairs=0 if turns is None else turns.shape[1] // 2,
        page_size=PAGE_SIZE,
    )
    return rotated


@triton.jit(do_not_specialize=["positions", "tables", "pages"])  # their alignment changes from step to step
def _rotate_and_store(
    queries,
    keys,
    values,
    row_stride,
    query_norm,
    key_norm,
    value_norm,
    turns,
    growth,
    rotated,
    cached_keys,
    cached_values,
    positions,
    tables,
    pages,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    group_block: tl.constexpr,
    size: tl.constexpr,
    size_block: tl.constexpr,
    pairs: tl.constexpr,
    page_size: tl.constexpr,
):
    """One row's key head, its value head, and the `group` query heads that read them."""
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    channel = tl.arange(0, size_block)[None, :]
    if turns is not None:
        turns += row * 2 * pairs

    member = tl.arange(0, group_block)[:, None]
    head = (kv_head * group + member) * size
    query = _prepared(queries + row * row_stride + head, member < group, channel, turns, size, pairs, *query_norm)
    if growth is not None:
        query *= tl.load(growth + row)
    tl.store(rotated + row * kv_heads * group * size + head + channel, query, (member < group) & (channel < size))

    if keys is not None:
        table = tl.load(tables + row)
        if table >= 0:
            position = tl.load(positions + row)
            page = tl.load(pages + table + position // page_size).to(tl.int64)
            slot = ((page * kv_heads + kv_head) * page_size + position % page_size) * size
            one = tl.arange(0, 1)[:, None]
            at = row * row_stride + kv_head * size + one
            key = _prepared(keys + at, one == 0, channel, turns, size, pairs, *key_norm)
            value = _prepared(values + at, one == 0, channel, None, size, pairs, *value_norm)
            tl.store(cached_keys + slot + channel, key, channel < size)
            tl.store(cached_values + slot + channel, value, channel < size)


@triton.jit
def _prepared(source, is_head, channel, turns, size: tl.constexpr, pairs: tl.constexpr, weight, eps, bias):
    """Some heads after their RMS norm and RoPE. `source` and `is_head` are [heads, 1]."""
    tl.static_assert(bias is None)
    x = tl.load(source + channel, is_head & (channel < size), 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / size + eps)
        x *= scale * tl.load(weight + channel, channel < size, 0.0)
    if turns is not None:
        is_low = channel < pairs
        is_turned = channel < 2 * pairs
        partner = tl.where(is_low, channel + pairs, channel - pairs)
        other = tl.load(source + partner, is_head & is_turned, 0.0).to(tl.float32)
        if weight is not None:
            other *= scale * tl.load(weight + partner, is_turned, 0.0)
        cos = tl.load(turns + channel % pairs, is_turned, 1.0)
        sin = tl.load(turns + pairs + channel % pairs, is_turned, 0.0)
        x = x * cos + other * tl.where(is_low, -sin, sin)
    return x
