"""Models that no family builds, against the blocks' own description: any composition must be lowered rightly."""

from dataclasses import replace

import numpy as np
import pytest

from headrace.backends.interface import Chunk, Draw
from headrace.models.blocks import (
    Block,
    Branch,
    ClampedGate,
    Embedding,
    LayerInputMlp,
    LayerInputs,
    Parallel,
)
from headrace.sampling import SamplingParams
from tests.support.backends.native import backend_logits
from tests.support.backends.parts import CONTEXT, TOKENS, VOCABULARY, WIDTH, Parts, backend_of, hidden_states
from tests.support.models.interpreter import interpreted_logits, interpreted_states

SLICE = 24


def normed_branches(parts):
    return parts.model(
        Block(parts.rms(), parts.attention(), parts.rms(), scale=0.7),
        Block(parts.layer_norm(), parts.mlp("gelu_tanh"), parts.layer_norm(), sum_scale=1.3),
        Block(parts.rms(), parts.mlp(ClampedGate(1.0, 1.7)), scale=0.4),
        logit_cap=1.5,
    )


def normed_sums(parts):
    tables = parts.matrix(VOCABULARY), 3.0, parts.matrix(CONTEXT), parts.matrix(2)
    return parts.model(
        Block(None, parts.attention(), sum_norm=parts.layer_norm()),
        Block(None, parts.mlp("gelu", gated=False), sum_norm=parts.layer_norm(), sum_scale=0.8),
        Block(None, replace(parts.mlp("relu", gated=False), output_gate=parts.linear(1)), scale=0.5),
        embedding=Embedding(*tables, parts.layer_norm()),
        final_norm=None,
    )


def nested_branches(parts):
    """Rows are dropped in the middle, while two levels of branches hold results."""
    inner = Parallel((Branch(parts.rms(), parts.mlp(), scale=0.5), Branch(None, parts.attention(), parts.rms())))
    outer = Parallel((Branch(None, parts.mlp()), Branch(parts.rms(), inner, parts.rms()), Branch(None, parts.mlp())))
    return parts.model(
        Block(None, Parallel((Branch(None, parts.attention()), Branch(None, parts.mlp()))), scale=0.6),
        Block(parts.layer_norm(), outer, parts.rms(), scale=0.9),
    )


def mixtures(parts):
    shared = Branch(None, replace(parts.mlp(), output_gate=parts.linear(1)))
    routed_apart = Branch(parts.rms(), parts.experts(norm=parts.rms()), parts.rms())
    return parts.model(
        Block(parts.rms(), Parallel((Branch(None, parts.experts()), shared))),
        Block(None, Parallel((Branch(parts.rms(), parts.mlp(), parts.rms()), routed_apart)), parts.rms()),
        Block(parts.rms(), parts.attention()),
        Block(parts.rms(), parts.experts(gated=False), scale=0.3),
    )


def inputs_for_each_layer(parts):
    def reader(index):
        return Block(None, LayerInputMlp(parts.linear(SLICE), parts.linear(WIDTH, SLICE), "gelu_tanh", index))

    first = parts.attention()
    inputs = LayerInputs(parts.linear(3 * SLICE), parts.rms(SLICE), parts.matrix(VOCABULARY, 3 * SLICE), 4.0)
    later = Block(parts.rms(), parts.attention(first.key_values))
    return parts.model(reader(0), Block(parts.rms(), first), reader(1), later, reader(2), layer_inputs=inputs)


MODELS = [normed_branches, normed_sums, nested_branches, mixtures, inputs_for_each_layer]


@pytest.mark.parametrize("build", MODELS)
def test_logits_are_what_the_blocks_describe(build, instruction_set):
    model = build(Parts())
    logits = backend_logits(backend_of(model, quantization="none"), TOKENS)
    np.testing.assert_allclose(logits, interpreted_logits(model, TOKENS), atol=2e-3)  # keys and values have 16 bits


@pytest.mark.parametrize("build", MODELS)
def test_a_row_has_the_same_bits_alone_in_a_crowd_and_chunked(build, instruction_set):
    backend = backend_of(build(Parts()))
    alone = hidden_states(backend, Chunk(TOKENS, 0, [0, 1], [], hidden_rows=len(TOKENS)))
    hidden_states(backend, Chunk(TOKENS[:20], 0, [2, 3], []))
    others = [Chunk([5] * 9, 0, [4], []), Chunk([6] * 4, 0, [5], [], hidden_rows=1)]
    crowded = hidden_states(backend, *others, Chunk(TOKENS[20:], 20, [2, 3], [], hidden_rows=2))
    np.testing.assert_array_equal(crowded[1:], alone[-2:])


def test_a_model_without_a_head_gives_the_hidden_states_of_a_pair():
    model = replace(normed_sums(Parts()), head=None)
    backend = backend_of(model, quantization="none")
    states = hidden_states(backend, Chunk(TOKENS, 0, [0, 1], [], hidden_rows=len(TOKENS), second_segment=11))
    np.testing.assert_allclose(states, interpreted_states(model, TOKENS, [0] * 11 + [1] * 18), atol=2e-3)
    assert not backend.info.generates


def test_hidden_states_follow_the_rows_of_draws():
    model = normed_branches(Parts())
    backend = backend_of(model, quantization="none")
    drawing = Chunk(TOKENS[:5], 0, [2], [Draw(SamplingParams(temperature=0), 0, TOKENS, 5, 5)])
    (drawn,) = backend.step([], [drawing, Chunk(TOKENS, 0, [0, 1], [], hidden_rows=3)])
    assert drawn.token == interpreted_logits(model, TOKENS)[4].argmax()
    np.testing.assert_allclose(backend.hidden_states(), interpreted_states(model, TOKENS)[-3:], atol=2e-3)


def test_rows_are_dropped_once_the_last_keys_and_values_are_stored():
    names = backend_of(inputs_for_each_layer(Parts())).program.op_names
    assert [name for name in names if name in ("store_kv", "keep_rows", "attend")] == [
        "store_kv",
        "keep_rows",
        "attend",
        "attend",
    ]


def test_norms_before_bodies_scales_and_additions_cost_no_operation():
    parts = Parts()
    model = parts.model(Block(parts.rms(), parts.attention(), scale=0.5), Block(parts.layer_norm(), parts.mlp()))
    names = backend_of(model).program.op_names
    assert names == ["embed", "qkv", "store_kv", "keep_rows", "attend", "output", "gate_up", "down"]


@pytest.mark.parametrize(
    ("message", "chunk"),
    [
        ("vocabulary", Chunk([VOCABULARY], 0, [2], [])),
        ("position", Chunk([1], CONTEXT, [2, 3, 4, 5], [])),
        ("not there", Chunk([1], 0, [2], [Draw(SamplingParams(), 0, [1], 1, 1, given=VOCABULARY)])),
    ],
)
def test_a_step_that_is_refused_writes_nothing(message, chunk):
    backend = backend_of(normed_sums(Parts()))
    expected = hidden_states(backend, Chunk(TOKENS[:9], 0, [0], [], hidden_rows=1))
    with pytest.raises(ValueError, match=message):
        backend.step([], [Chunk([3] * 8, 0, [0], []), chunk])
    np.testing.assert_array_equal(hidden_states(backend, Chunk(TOKENS[8:9], 8, [0], [], hidden_rows=1)), expected)


def test_steps_and_costs_are_sized_by_the_experts_that_a_token_uses():
    def info_with(**experts):
        parts = Parts()
        return backend_of(parts.model(Block(None, parts.attention()), Block(None, parts.experts(**experts)))).info

    dense = info_with(count=2, top_k=2)
    sparse = info_with(count=24, top_k=2)
    assert (dense.max_step_tokens, dense.min_step_work) == (256, 32)
    assert 9 * 32 < sparse.min_step_work < 12 * 32  # attention's weights are read by every token
    assert sparse.max_step_tokens == pytest.approx(2 * sparse.min_step_work, abs=1)
    assert sparse.draw_cost == pytest.approx(dense.draw_cost, rel=0.05)
