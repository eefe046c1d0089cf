"""Activations, norms and experts in float64. The kernels' tests also run where there is NumPy and no PyTorch."""

import math

import numpy as np

from headrace.models.blocks import ClampedGate, LayerNorm


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


ACTIVATIONS = {
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
}


def gated(activation, gate, up):
    if not isinstance(activation, ClampedGate):
        return ACTIVATIONS[activation](gate) * up
    gate = np.minimum(gate, activation.limit)
    return (up.clip(-activation.limit, activation.limit) + 1) * gate * sigmoid(activation.slope * gate)


def normed(norm, x):
    if isinstance(norm, LayerNorm):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + norm.eps) * norm.weight + norm.bias
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.eps) * norm.weight


def project(linear, x):
    return x @ linear.weight.values.T + (0 if linear.bias is None else linear.bias)


def mlp_of(mlp, x):
    return project(mlp.down, gated(mlp.activation, project(mlp.gate, x), project(mlp.up, x)))


def mixture_of(mixture, x):
    router = mixture.router
    logits = project(router.logits, x)
    scores = softmax(logits) if router.scoring == "softmax" else sigmoid(logits)
    merits = scores + (0 if router.choice_bias is None else router.choice_bias)
    ranks = np.argsort(np.argsort(-merits, kind="stable"))
    weights = np.where(ranks < router.top_k, scores, 0)
    if router.normalizes:
        weights /= weights.sum(-1, keepdims=True)
    if router.gains is not None:
        weights *= router.gains
    return sum(weights[:, [index]] * mlp_of(expert, x) for index, expert in enumerate(mixture.experts))
