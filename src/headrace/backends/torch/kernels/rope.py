# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"
"""The heads' norms, RoPE, and the write to the KV cache, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.torch.batch import PAGE_SIZE, Batch
from headrace.backends.torch.kernels import Norm


def rotate_and_store(
    qkv: Tensor, turns: Tensor, query_norm: Norm | None, key_norm: Norm | None, cache: Tensor, batch: Batch
) -> Tensor:
    _, _, kv_heads, _, head_size = cache.shape
    rows = len(qkv)
    heads = qkv.shape[1] // head_size - 2 * kv_heads
    queries = qkv.new_empty((rows, heads, head_size))
    _rotate_and_store[rows, kv_heads](
        qkv,
        turns,
        *(query_norm or (None, 0.0)),
        *(key_norm or (None, 0.0)),
        queries,
        cache[0],
        cache[1],
        batch.positions,
        batch.tables,
        batch.pages,
        kv_heads=kv_heads,
        group=heads // kv_heads,
        group_block=triton.next_power_of_2(heads // kv_heads),
        size=head_size,
        half_block=triton.next_power_of_2(head_size // 2),
        page_size=PAGE_SIZE,
    )
    return queries


@triton.jit(do_not_specialize=["positions", "tables", "pages"])  # their alignment changes from step to step
def _rotate_and_store(
    qkv,
    turns,
    query_weight,
    query_eps,
    key_weight,
    key_eps,
    queries,
    keys,
    values,
    positions,
    tables,
    pages,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    group_block: tl.constexpr,
    size: tl.constexpr,
    half_block: tl.constexpr,
    page_size: tl.constexpr,
):
    """One row's key head, its value head, and the `group` query heads that read them."""
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    qkv += row * kv_heads * (group + 2) * size
    turns += row * size

    member = tl.arange(0, group_block)[:, None]
    query = (kv_head * group + member) * size
    target = queries + row * kv_heads * group * size + query
    _rotate(qkv + query, target, member < group, turns, query_weight, query_eps, size, half_block)

    table = tl.load(tables + row)
    if table >= 0:
        position = tl.load(positions + row)
        page = tl.load(pages + table + position // page_size).to(tl.int64)
        slot = ((page * kv_heads + kv_head) * page_size + position % page_size) * size
        key = (kv_heads * group + kv_head) * size
        one = tl.arange(0, 1)[:, None]
        _rotate(qkv + key + one, keys + slot + one, one == 0, turns, key_weight, key_eps, size, half_block)
        channel = tl.arange(0, 2 * half_block)
        value = tl.load(qkv + key + kv_heads * size + channel, channel < size)
        tl.store(values + slot + channel, value, channel < size)


@triton.jit
def _rotate(source, target, is_head, turns, weight, eps, size: tl.constexpr, half_block: tl.constexpr):
    """`source`, `target` and `is_head` are [heads, 1]."""
    half: tl.constexpr = size // 2
    channel = tl.arange(0, half_block)[None, :]
    is_channel = channel < half
    inside = is_head & is_channel
    low = tl.load(source + channel, inside, 0.0).to(tl.float32)
    high = tl.load(source + half + channel, inside, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / size + eps)
        low *= scale * tl.load(weight + channel, is_channel)
        high *= scale * tl.load(weight + half + channel, is_channel)
    cos = tl.load(turns + channel, is_channel)
    sin = tl.load(turns + half + channel, is_channel)
    tl.store(target + channel, low * cos - high * sin, inside)
    tl.store(target + half + channel, high * cos + low * sin, inside)
