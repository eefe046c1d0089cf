"""`Kernels` in plain PyTorch. Attention here knows nothing of tiles, so it also checks how they are planned."""

import torch
from torch import Tensor
from torch.nn import functional

from headrace.backends.torch.batch import NO_TABLE, PAGE_SIZE, Batch, pages_for
from headrace.backends.torch.kernels import Norm
from headrace.backends.torch.weights import PackedWeight


def add_norm(residual: Tensor, delta: Tensor, norm: Norm) -> Tensor:
    residual += delta
    return _normalize(residual, norm).to(delta.dtype)


def gated_silu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=1)
    return (functional.silu(gate) * up).to(gate_up.dtype)


def packed_product(x: Tensor, weight: PackedWeight) -> Tensor:
    x = weight.arrange(x)
    return functional.linear(x, weight.rows(slice(None))[:, : x.shape[1]].to(x.dtype), weight.bias)


def rotate_and_store(
    qkv: Tensor, turns: Tensor, query_norm: Norm | None, key_norm: Norm | None, cache: Tensor, batch: Batch
) -> Tensor:
    _, _, kv_heads, _, head_size = cache.shape
    queries, keys, values = qkv.view(len(qkv), -1, head_size).tensor_split([-2 * kv_heads, -kv_heads], dim=1)
    real = batch.tables != NO_TABLE
    positions = batch.positions[real]
    pages = batch.pages[batch.tables[real] + positions // PAGE_SIZE]
    cache[0][pages, :, positions % PAGE_SIZE] = _rotate(keys, turns, key_norm)[real]
    cache[1][pages, :, positions % PAGE_SIZE] = values[real]
    return _rotate(queries, turns, query_norm)


def attend(queries: Tensor, cache: Tensor, batch: Batch, window: int | None) -> Tensor:
    mixed = torch.zeros_like(queries)
    for table in set(batch.tables.tolist()) - {NO_TABLE}:
        rows = batch.tables == table
        positions = batch.positions[rows]
        length = int(positions[-1]) + 1
        pages = batch.pages[table : table + pages_for(length)]
        keys, values = cache[:, pages].transpose(1, 2).flatten(2, 3)[:, None, :, :length].float()
        distance = positions[:, None] - torch.arange(length, device=queries.device)
        visible = (distance >= 0) & (distance < (window or length))
        own = queries[rows].transpose(0, 1)[None].float()
        result = functional.scaled_dot_product_attention(own, keys, values, visible, enable_gqa=True)
        mixed[rows] = result[0].transpose(0, 1).to(mixed.dtype)
    return mixed.flatten(1)


def copy_pages(cache: Tensor, copies: Tensor) -> None:
    for source, target in copies.tolist():
        cache[:, :, target] = cache[:, :, source]


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)


def _rotate(heads: Tensor, turns: Tensor, norm: Norm | None) -> Tensor:
    low, high = (_normalize(heads.float(), norm) if norm else heads.float()).chunk(2, dim=2)
    cos, sin = turns[:, None].chunk(2, dim=2)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=2).to(heads.dtype)
