"""Computes a `Model` as the docstrings of its blocks say: a whole sequence at once, in float32, with no cache."""

import math

import numpy as np
import torch
from torch.nn import functional

from headrace.models import blocks
from tests.support.models.checkpoint_tools import dequantize


def interpreted_logits(model, token_ids):
    """float32 [tokens, vocabulary]."""
    logits = _linear(model.head, torch.from_numpy(interpreted_states(model, token_ids)))
    return _capped(logits, model.logit_cap).numpy()


def interpreted_states(model, token_ids, segments=None):
    """float32 [tokens, hidden size], after the final norm."""
    stream = _embed(model.embedding, token_ids, segments or [0] * len(token_ids))
    run = _Run(_layer_inputs(model.layer_inputs, stream, token_ids) if model.layer_inputs else None)
    for block in model.blocks:
        stream = block.sum_scale * _norm(block.sum_norm, stream + run.branch(block, stream))
    return _norm(model.final_norm, stream).numpy()


class _Run:
    def __init__(self, layer_inputs):
        self._layer_inputs = layer_inputs
        self._key_values = {}

    def branch(self, branch, x):
        result = self._body(branch.body, _norm(branch.pre_norm, x), x)
        return branch.scale * _norm(branch.post_norm, result)

    def _body(self, body, x, before_norm):
        match body:
            case blocks.Parallel():
                return sum(self.branch(branch, x) for branch in body.branches)
            case blocks.Attention():
                return self._attention(body, x)
            case blocks.Mlp():
                return _mlp(body, x)
            case blocks.Experts():
                return _experts(body, x, _norm(body.router.norm, before_norm) if body.router.norm else x)
            case blocks.LayerInputMlp():
                gate = _activate(body.activation, _linear(body.gate, x))
                return _linear(body.down, gate * self._layer_inputs[:, body.index])
            case blocks.DeltaNet():
                return _delta_net(body, x)
            case blocks.ShortConvolution():
                mixed = _convolve(body.convolution, _linear(body.input_gate, x) * _linear(body.value, x))
                return _linear(body.output, _linear(body.output_gate, x) * mixed)
        raise TypeError(body)

    def _attention(self, attention, x):
        stored = attention.key_values
        if stored not in self._key_values:
            self._key_values[stored] = _keys_and_values(stored, attention.rope, x)
        group = attention.heads // stored.heads
        keys, values = (part.repeat_interleave(group, 1) for part in self._key_values[stored])

        positions = torch.arange(len(x))
        queries = _linear(attention.query, x).unflatten(1, (attention.heads, -1))
        queries = _turn(attention.rope, _norm(attention.query_norm, queries))
        growth = attention.query_growth
        if growth:
            queries = queries * (1 + growth.rate * torch.log(1 + positions // growth.period))[:, None, None]

        scores = _capped(attention.score_scale * torch.einsum("qhc,khc->hqk", queries, keys), attention.score_cap)
        distances = positions[None, :] - positions[:, None]  # of a key from its query
        if attention.distance_bias:
            reach = attention.distance_bias.reach
            scores += _tensor(attention.distance_bias.table)[:, reach + distances.clip(-reach, reach)]
        if attention.causal:
            scores[:, distances > 0] = -math.inf
        if stored.window:
            scores[:, distances <= -stored.window] = -math.inf
        if attention.sinks is not None:
            scores = torch.cat([scores, _tensor(attention.sinks)[:, None, None].expand(-1, len(x), 1)], -1)
        result = torch.einsum("hqk,khc->qhc", scores.softmax(-1)[..., : len(x)], values).flatten(1)
        if attention.gate:
            result = result * _linear(attention.gate, x).sigmoid()
        return _linear(attention.output, result)


def _embed(embedding, token_ids, segments):
    stream = embedding.gain * _matrix(embedding.tokens)[token_ids]
    if embedding.positions:
        stream += _matrix(embedding.positions)[: len(token_ids)]
    if embedding.segments:
        stream += _matrix(embedding.segments)[segments]
    return _norm(embedding.norm, stream)


def _layer_inputs(inputs, embedded, token_ids):
    by_layer = (-1, len(inputs.norm.weight))
    projected = _norm(inputs.norm, _linear(inputs.projection, embedded).unflatten(1, by_layer))
    return projected + inputs.table_gain * _matrix(inputs.table)[token_ids].unflatten(1, by_layer)


def _keys_and_values(stored, rope, x):
    keys = _linear(stored.key, x).unflatten(1, (stored.heads, stored.head_size))
    values = _linear(stored.value, x).view_as(keys) if stored.value else keys
    return _turn(rope, _norm(stored.key_norm, keys)), _norm(stored.value_norm, values)


def _turn(rope, heads):
    if rope is None:
        return heads
    pairs = len(rope.frequencies)
    angles = torch.arange(len(heads))[:, None, None] * _tensor(rope.frequencies)
    cos = rope.gain * angles.cos()
    sin = rope.gain * angles.sin()
    first, second, rest = heads.split([pairs, pairs, heads.shape[-1] - 2 * pairs], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _mlp(mlp, x):
    up = _linear(mlp.up, x)
    if mlp.gate is None:
        inner = _activate(mlp.activation, up)
    elif isinstance(mlp.activation, blocks.ClampedGate):
        limit = mlp.activation.limit
        gate = _linear(mlp.gate, x).clip(max=limit)
        inner = (up.clip(-limit, limit) + 1) * gate * (mlp.activation.slope * gate).sigmoid()
    else:
        inner = _activate(mlp.activation, _linear(mlp.gate, x)) * up
    result = _linear(mlp.down, inner)
    return result * _linear(mlp.output_gate, x).sigmoid() if mlp.output_gate else result


def _experts(experts, x, router_input):
    router = experts.router
    logits = _linear(router.logits, router_input)
    scores = logits.softmax(-1) if router.scoring == "softmax" else logits.sigmoid()
    for_choosing = scores if router.choice_bias is None else scores + _tensor(router.choice_bias)
    weights = scores * torch.zeros_like(scores).scatter(1, for_choosing.topk(router.top_k).indices, 1)
    if router.normalizes:
        weights /= weights.sum(-1, keepdim=True)
    if router.gains is not None:
        weights *= _tensor(router.gains)
    return sum(weights[:, index, None] * _mlp(expert, x) for index, expert in enumerate(experts.experts))


def _delta_net(net, x):
    key_channels = net.key_heads * net.key_size
    mixed = functional.silu(_convolve(net.convolution, _linear(net.qkv, x)))
    queries, keys, values = mixed.split([key_channels, key_channels, net.value_heads * net.value_size], -1)
    queries = _unit_heads(net, queries) / math.sqrt(net.key_size)
    keys = _unit_heads(net, keys)
    values = values.unflatten(1, (net.value_heads, -1))
    decays = torch.exp(-_tensor(net.decay_rates) * functional.softplus(_linear(net.decay, x)))
    strengths = _linear(net.strength, x).sigmoid()

    state = torch.zeros(net.value_heads, net.key_size, net.value_size)
    results = []
    for query, key, value, decay, strength in zip(queries, keys, values, decays, strengths, strict=True):
        state *= decay[:, None, None]
        change = strength[:, None] * (value - torch.einsum("hk,hkv->hv", key, state))
        state += key[:, :, None] * change[:, None, :]
        results.append(torch.einsum("hk,hkv->hv", query, state))
    normed = _norm(net.norm, torch.stack(results)).flatten(1)
    return _linear(net.output, normed * functional.silu(_linear(net.gate, x)))


def _unit_heads(net, channels):
    heads = channels.unflatten(1, (net.key_heads, -1))[:, list(net.key_head_of)]
    return heads / (heads.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def _convolve(taps, x):
    channels, width = taps.shape
    return functional.conv1d(functional.pad(x.T, (width - 1, 0)), _tensor(taps)[:, None], groups=channels).T


def _activate(activation, x):
    if activation == "gelu_tanh":
        return functional.gelu(x, approximate="tanh")
    return getattr(functional, activation)(x)


def _norm(norm, x):
    if norm is None:
        return x
    if isinstance(norm, blocks.LayerNorm):
        return functional.layer_norm(x, norm.weight.shape, _tensor(norm.weight), _tensor(norm.bias), norm.eps)
    return functional.rms_norm(x, norm.weight.shape, _tensor(norm.weight), norm.eps)


def _capped(x, cap):
    return cap * torch.tanh(x / cap) if cap else x


def _linear(linear, x):
    return functional.linear(x, _matrix(linear.weight), None if linear.bias is None else _tensor(linear.bias))


def _matrix(matrix):
    return torch.tensor(dequantize(matrix))


def _tensor(vector):
    assert vector.dtype == np.float32
    return torch.tensor(vector)
