"""What the blocks' docstrings say, in NumPy and float64, for matrices that know their `values`."""

import math

import numpy as np

from headrace.models.blocks import Attention, ClampedGate, Experts, LayerInputMlp, LayerNorm, Mlp, Parallel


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
    if norm is None:
        return x
    if isinstance(norm, LayerNorm):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + norm.eps) * norm.weight + norm.bias
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.eps) * norm.weight


def project(linear, x):
    return x @ linear.weight.values.T + (0 if linear.bias is None else linear.bias)


def mlp_of(mlp, x):
    up = project(mlp.up, x)
    units = gated(mlp.activation, project(mlp.gate, x), up) if mlp.gate else gated(mlp.activation, up, 1)
    result = project(mlp.down, units)
    return result * sigmoid(project(mlp.output_gate, x)) if mlp.output_gate else result


def mixture_of(mixture, x, routed):
    router = mixture.router
    logits = project(router.logits, routed)
    scores = softmax(logits) if router.scoring == "softmax" else sigmoid(logits)
    merits = scores + (0 if router.choice_bias is None else router.choice_bias)
    ranks = np.argsort(np.argsort(-merits, kind="stable"))
    weights = np.where(ranks < router.top_k, scores, 0)
    if router.normalizes:
        weights /= weights.sum(-1, keepdims=True)
    if router.gains is not None:
        weights *= router.gains
    return sum(weights[:, [index]] * mlp_of(expert, x) for index, expert in enumerate(mixture.experts))


class Reference:
    """One sequence. Attention is of the plainest kind: causal, with one head and no RoPE."""

    def __init__(self, model, tokens, second_segment=None):
        self._key_values = {}
        embedding = model.embedding
        positions = np.arange(len(tokens))
        x = embedding.gain * embedding.tokens.values[tokens]
        if embedding.positions:
            x += embedding.positions.values[positions]
        if embedding.segments:
            x += embedding.segments.values[np.where(positions < (second_segment or len(tokens)), 0, 1)]
        x = normed(embedding.norm, x)
        if inputs := model.layer_inputs:
            shape = (len(tokens), -1, len(inputs.norm.weight))
            looked_up = inputs.table_gain * inputs.table.values[tokens].reshape(shape)
            self._layer_inputs = normed(inputs.norm, project(inputs.projection, x).reshape(shape)) + looked_up
        for block in model.blocks:
            x = block.sum_scale * normed(block.sum_norm, x + self._branch(block, x))
        self.hidden_states = normed(model.final_norm, x)
        if model.head:
            logits = project(model.head, self.hidden_states)
            self.logits = model.logit_cap * np.tanh(logits / model.logit_cap) if model.logit_cap else logits

    def _branch(self, branch, stream):
        x = normed(branch.pre_norm, stream)
        match body := branch.body:
            case Parallel():
                result = sum(self._branch(each, x) for each in body.branches)
            case Mlp():
                result = mlp_of(body, x)
            case Experts():
                result = mixture_of(body, x, normed(body.router.norm or branch.pre_norm, stream))
            case LayerInputMlp():
                units = gated(body.activation, project(body.gate, x), self._layer_inputs[:, body.index])
                result = project(body.down, units)
            case Attention():
                result = self._attention(body, x)
        return branch.scale * normed(branch.post_norm, result)

    def _attention(self, attention, x):
        stored = attention.key_values
        keys, values = self._key_values.setdefault(stored, (project(stored.key, x), project(stored.value, x)))
        scores = attention.score_scale * project(attention.query, x) @ keys.T
        return project(attention.output, softmax(np.where(np.tri(len(x)), scores, -np.inf)) @ values)
