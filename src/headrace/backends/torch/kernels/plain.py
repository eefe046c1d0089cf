"""`Kernels` in plain PyTorch. Attention here knows nothing of tiles, so it also checks how they are planned."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from headrace.backends.torch.batch import NO_SLOT, Move, Tiles
from headrace.backends.torch.caches import DeltaStates
from headrace.backends.torch.kernels import (
    UNIT_LENGTH_EPS,
    Activation,
    DeltaRule,
    HeadNorms,
    Heads,
    Joint,
    Norm,
    Scoring,
)
from headrace.backends.torch.tiles import NO_TABLE, PAGE_SIZE
from headrace.backends.torch.weights import PackedWeight, Weight
from headrace.models.blocks import ClampedGate

QUERY_ROWS = 256  # whose scores are held at a time

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "identity": lambda x: x,
}


def add_norm(residual: Tensor, delta: Tensor, joint: Joint, norm: Norm | None, dtype: torch.dtype) -> Tensor:
    total = residual + joint.scale * normalize(delta, joint.post_norm, torch.float32)
    total = joint.sum_scale * normalize(total, joint.sum_norm, torch.float32)
    residual.copy_(total)
    return normalize(total, norm, dtype)


def normalize(x: Tensor, norm: Norm | None, dtype: torch.dtype) -> Tensor:
    if norm is None:
        return x.to(dtype)
    if norm.bias is None:
        return functional.rms_norm(x.float(), norm.weight.shape, norm.weight, norm.eps).to(dtype)
    return functional.layer_norm(x.float(), norm.weight.shape, norm.weight, norm.bias, norm.eps).to(dtype)


def activate(gate: Tensor, factor: Tensor | None, activation: Activation) -> Tensor:
    if isinstance(activation, ClampedGate):
        assert factor is not None
        clamped = gate.float().clamp(max=activation.limit)
        result = clamped * torch.sigmoid(activation.slope * clamped)
        factor = factor.float().clamp(-activation.limit, activation.limit) + 1
    else:
        result = _ACTIVATIONS[activation](gate.float())
    return (result if factor is None else result * factor).to(gate.dtype)


def packed_product(x: Tensor, weight: PackedWeight) -> Tensor:
    return _product(weight.arrange(x), weight, slice(None))


def grouped_product(x: Tensor, weight: Weight, ends: Tensor) -> Tensor:
    if isinstance(weight, PackedWeight):
        x = weight.arrange(x, ends)
    outputs = weight.outputs // len(ends)
    groups = x.tensor_split(ends[:-1].tolist())
    products = [
        _product(rows, weight, slice(group * outputs, (group + 1) * outputs))
        for group, rows in enumerate(groups)
        if len(rows)
    ]
    return torch.cat(products)


def mix_rows(x: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    return (x[places] * weights[:, :, None]).sum(dim=1).to(x.dtype)


def rotate_and_store(
    heads: Heads, norms: HeadNorms, turns: Tensor | None, growth: Tensor | None, cache: Tensor, tiles: Tiles
) -> Tensor:
    def prepared(x: Tensor, norm: Norm | None, turns: Tensor | None) -> Tensor:
        x = normalize(x.reshape(len(x), -1, cache.shape[-1]), norm, torch.float32)
        return x if turns is None else _rotate(x, turns)

    if heads.keys is not None and heads.values is not None:
        real = tiles.tables != NO_TABLE
        positions = tiles.positions[real]
        pages = tiles.pages[tiles.tables[real] + positions // PAGE_SIZE]
        cache[0][pages, :, positions % PAGE_SIZE] = prepared(heads.keys, norms.key, turns)[real].to(cache.dtype)
        cache[1][pages, :, positions % PAGE_SIZE] = prepared(heads.values, norms.value, None)[real].to(cache.dtype)
    queries = prepared(heads.queries, norms.query, turns)
    return (queries if growth is None else queries * growth[:, None, None]).to(cache.dtype)


def attend(queries: Tensor, cache: Tensor, tiles: Tiles, scoring: Scoring) -> Tensor:
    mixed = torch.zeros_like(queries)
    for table in set(tiles.tables.tolist()) - {NO_TABLE}:
        rows = (tiles.tables == table).nonzero()[:, 0]
        first, last = tiles.positions[rows[[0, -1]]].tolist()
        if scoring.causal:
            first = max(first - scoring.window + 1, 0) if scoring.window else 0
        seen = torch.arange(first, last + 1, device=queries.device)
        pages = tiles.pages[table + seen // PAGE_SIZE]
        keys, values = (side[pages, :, seen % PAGE_SIZE].float() for side in cache)
        for some in rows.split(QUERY_ROWS):
            distance = seen - tiles.positions[some, None]
            mixed[some] = _attend_rows(queries[some].float(), keys, values, distance, scoring).to(mixed.dtype)
    return mixed.flatten(1)


def copy_pages(cache: Tensor, copies: Tensor) -> None:
    for source, target in copies.tolist():
        cache[:, :, target] = cache[:, :, source]


def convolve(x: Tensor, taps: Tensor, past: Tensor, moves: Tensor, activation: Activation) -> Tensor:
    channels, width = taps.shape
    needed = width - 1
    result = taps.new_zeros(x.shape)
    for move in _moves(moves):
        rows = slice(move.first_row, move.first_row + move.rows)
        before = taps.new_zeros((needed, channels))
        if move.source != NO_SLOT:
            before = past[move.source, move.accepted : move.accepted + needed]
        inputs = torch.cat((before, x[rows].float()))
        result[rows] = activate((inputs.unfold(0, width, 1) * taps).sum(dim=2), None, activation)
        past[move.target, : needed + move.drafted] = inputs[move.rows - move.drafted :]
    return result


def delta_rule(inputs: Tensor, rule: DeltaRule, states: DeltaStates, moves: Tensor) -> Tensor:
    _, heads, _, value_size = states.matrices.shape
    result = inputs.new_zeros((len(inputs), heads * value_size))
    for move in _moves(moves):
        state = torch.zeros_like(states.matrices[0])
        if move.source != NO_SLOT:
            state = states.matrices[move.source].clone()
            for token in states.drafts[move.source, : move.accepted]:
                _advance(state, token, rule)
        end = move.first_row + move.rows
        first_drafted = end - move.drafted
        for row in range(move.first_row, end):
            result[row] = _advance(state, inputs[row], rule)
            if row == first_drafted - 1:
                states.matrices[move.target] = state
        states.drafts[move.target, : move.drafted] = inputs[first_drafted:end]
    return result


def _product(x: Tensor, weight: Weight, outputs: slice) -> Tensor:
    bias = None if weight.bias is None else weight.bias[outputs]
    return functional.linear(x, weight.rows(outputs)[:, : x.shape[1]].to(x.dtype), bias)


def _rotate(heads: Tensor, turns: Tensor) -> Tensor:
    cos, sin = turns[:, None].chunk(2, dim=2)
    low, high, rest = heads.tensor_split([cos.shape[2], turns.shape[1]], dim=2)
    return torch.cat((low * cos - high * sin, high * cos + low * sin, rest), dim=2)


def _attend_rows(queries: Tensor, keys: Tensor, values: Tensor, distance: Tensor, scoring: Scoring) -> Tensor:
    """Keys and values are [positions, kv heads, size]. `distance` is [rows, positions], from query to key."""
    grouped = torch.unflatten(queries, 1, (keys.shape[1], -1))
    scores = torch.einsum("rkgd,pkd->kgrp", grouped, keys).flatten(0, 1) * scoring.scale
    if scoring.cap:
        scores = scoring.cap * torch.tanh(scores / scoring.cap)
    if scoring.distance_bias is not None:
        reach = scoring.distance_bias.shape[1] // 2
        scores += scoring.distance_bias[:, reach + distance.clamp(-reach, reach)]
    if scoring.causal:
        scores.masked_fill_(distance > 0, -torch.inf)
    if scoring.window:
        scores.masked_fill_(distance.abs() >= scoring.window, -torch.inf)
    if scoring.sinks is not None:
        scores = torch.cat((scores, scoring.sinks[:, None, None].expand(-1, len(queries), 1)), dim=2)
    weights = scores.softmax(dim=2)[:, :, : len(keys)]
    return torch.einsum("kgrp,pkd->rkgd", torch.unflatten(weights, 0, grouped.shape[1:3]), values).flatten(1, 2)


def _moves(moves: Tensor) -> list[Move]:
    return [move for move in map(Move._make, moves.tolist()) if move.rows > 0]


def _advance(state: Tensor, token: Tensor, rule: DeltaRule) -> Tensor:
    """Fold one token into `state`, and return what its queries read."""
    heads, key_size, value_size = state.shape
    pairs, values, decay, strength = token.split_with_sizes(
        [2 * rule.key_heads * key_size, heads * value_size, heads, heads]
    )
    pairs = pairs.view(2, rule.key_heads, key_size, 1)[:, rule.key_head_of]
    queries, keys = pairs * torch.rsqrt(pairs.square().sum(dim=2, keepdim=True) + UNIT_LENGTH_EPS)
    state *= torch.exp(-rule.decay_rates * functional.softplus(decay))[:, None, None]
    error = values.view(heads, value_size) - (keys * state).sum(dim=1)
    state += keys * (strength.sigmoid()[:, None] * error)[:, None]
    return torch.sum(queries * state, dim=1).flatten() / math.sqrt(key_size)
