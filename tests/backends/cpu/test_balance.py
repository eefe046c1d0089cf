from dataclasses import replace

import numpy as np

from headrace.backends.cpu import backend as backend_module
from headrace.backends.interface import Chunk
from headrace.models.blocks import Block
from tests.support.backends.parts import TOKENS, Parts, backend_of, hidden_states

HUGE = 5  # a channel


def encoder_with_a_huge_channel():
    """As in a trained one, the weights that read it are small."""
    parts = Parts()
    attention = replace(parts.attention(), causal=False)
    mlp = parts.mlp("gelu", gated=False)
    for linear in (attention.query, *attention.key_values.linears, mlp.up):
        linear.weight.rows[:, HUGE] /= 60
    model = parts.model(Block(None, attention), Block(None, mlp), head=None, final_norm=None)
    positions = parts.matrix(model.context_length)
    positions.rows[:, HUGE] = 60
    return replace(model, embedding=replace(model.embedding, positions=positions))


def states(model, **config):
    return hidden_states(backend_of(model, **config), Chunk(TOKENS, 0, [], [], hidden_rows=len(TOKENS)))


def test_a_huge_channel_does_not_spoil_int8(instruction_set, monkeypatch):
    model = encoder_with_a_huge_channel()
    exact = states(model, quantization="none")
    balanced = np.linalg.norm(states(model) - exact)
    monkeypatch.setattr(backend_module, "balance_channels", lambda *_: None)
    assert balanced < np.linalg.norm(states(model) - exact) / 4


def test_the_balance_is_the_same_on_any_threads():
    model = encoder_with_a_huge_channel()
    np.testing.assert_array_equal(states(model, threads=1), states(model, threads=3))
