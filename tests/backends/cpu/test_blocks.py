"""Models that no family builds, against the blocks' own description: any composition must be lowered rightly."""

from dataclasses import replace

import numpy as np
import pytest

from headrace.backends.cpu import backend as backend_module
from headrace.backends.interface import Chunk, Draw
from headrace.models.blocks import (
    Attention,
    Block,
    Branch,
    ClampedGate,
    Embedding,
    Experts,
    KeyValues,
    LayerInputMlp,
    LayerInputs,
    LayerNorm,
    Linear,
    Mlp,
    Model,
    Parallel,
    RmsNorm,
    Router,
)
from headrace.sampling import SamplingParams
from tests.support.backends.matrices import stored_matrix
from tests.support.backends.native import backend_logits, cpu_backend
from tests.support.models.interpreter import interpreted_logits, interpreted_states

WIDTH, HEAD, SLICE, VOCABULARY, CONTEXT = 72, 32, 24, 90, 48
TOKENS = [7 * index % VOCABULARY for index in range(29)]


class Parts:
    def __init__(self):
        self._rng = np.random.default_rng(0)

    def matrix(self, outputs, inputs=WIDTH):
        return stored_matrix("float32", (outputs, inputs), self._rng)

    def vector(self, size, mean=0.0):
        return self._rng.uniform(mean - 0.5, mean + 0.5, size).astype(np.float32)

    def linear(self, outputs, inputs=WIDTH):
        return Linear(self.matrix(outputs, inputs), self.vector(outputs))

    def rms(self, width=WIDTH):
        return RmsNorm(self.vector(width, 1.0), 0.01)

    def layer_norm(self):
        return LayerNorm(self.vector(WIDTH, 1.0), self.vector(WIDTH), 0.01)

    def mlp(self, activation="silu", gated=True):
        return Mlp(self.linear(100) if gated else None, self.linear(100), self.linear(WIDTH, 100), activation)

    def experts(self, count=6, top_k=2, norm=None, **mlp):
        return Experts(Router(self.linear(count), top_k, norm=norm), tuple(self.mlp(**mlp) for _ in range(count)))

    def attention(self, key_values=None):
        key_values = key_values or KeyValues(self.linear(HEAD), self.linear(HEAD), 1, HEAD)
        return Attention(self.linear(HEAD), key_values, self.linear(WIDTH, HEAD), 1, HEAD**-0.5, None)

    def model(self, *blocks, **changes):
        model = Model(Embedding(self.matrix(VOCABULARY)), list(blocks), self.rms(), self.linear(VOCABULARY), CONTEXT)
        return replace(model, **changes)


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


@pytest.fixture
def backend_of(monkeypatch):
    def backend_of(model, **config):
        monkeypatch.setattr(backend_module, "load_model", lambda *_: model)
        return cpu_backend("in memory", threads=2, kv_cache_memory_bytes=1 << 20, **config)

    return backend_of


def hidden_states(backend, *chunks):
    assert backend.step([], chunks) == []
    return backend.hidden_states().copy()


@pytest.mark.parametrize("build", MODELS)
def test_logits_are_what_the_blocks_describe(build, backend_of, instruction_set):
    model = build(Parts())
    logits = backend_logits(backend_of(model, quantization="none"), TOKENS)
    np.testing.assert_allclose(logits, interpreted_logits(model, TOKENS), atol=2e-3)  # keys and values have 16 bits


@pytest.mark.parametrize("build", MODELS)
def test_a_row_has_the_same_bits_alone_in_a_crowd_and_chunked(build, backend_of, instruction_set):
    backend = backend_of(build(Parts()))
    alone = hidden_states(backend, Chunk(TOKENS, 0, [0, 1], [], hidden_rows=len(TOKENS)))
    hidden_states(backend, Chunk(TOKENS[:20], 0, [2, 3], []))
    others = [Chunk([5] * 9, 0, [4], []), Chunk([6] * 4, 0, [5], [], hidden_rows=1)]
    crowded = hidden_states(backend, *others, Chunk(TOKENS[20:], 20, [2, 3], [], hidden_rows=2))
    np.testing.assert_array_equal(crowded[1:], alone[-2:])


def test_a_model_without_a_head_gives_the_hidden_states_of_a_pair(backend_of):
    model = replace(normed_sums(Parts()), head=None)
    backend = backend_of(model, quantization="none")
    states = hidden_states(backend, Chunk(TOKENS, 0, [0, 1], [], hidden_rows=len(TOKENS), second_segment=11))
    np.testing.assert_allclose(states, interpreted_states(model, TOKENS, [0] * 11 + [1] * 18), atol=2e-3)
    assert not backend.info.generates


def test_hidden_states_follow_the_rows_of_draws(backend_of):
    model = normed_branches(Parts())
    backend = backend_of(model, quantization="none")
    drawing = Chunk(TOKENS[:5], 0, [2], [Draw(SamplingParams(temperature=0), 0, TOKENS, 5, 5)])
    (drawn,) = backend.step([], [drawing, Chunk(TOKENS, 0, [0, 1], [], hidden_rows=3)])
    assert drawn.token == interpreted_logits(model, TOKENS)[4].argmax()
    np.testing.assert_allclose(backend.hidden_states(), interpreted_states(model, TOKENS)[-3:], atol=2e-3)


def test_rows_are_dropped_once_the_last_keys_and_values_are_stored(backend_of):
    names = backend_of(inputs_for_each_layer(Parts())).program.op_names
    assert [name for name in names if name in ("store_kv", "keep_rows", "attend")] == [
        "store_kv",
        "keep_rows",
        "attend",
        "attend",
    ]


def test_norms_before_bodies_scales_and_additions_cost_no_operation(backend_of):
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
def test_a_step_that_is_refused_writes_nothing(message, chunk, backend_of):
    backend = backend_of(normed_sums(Parts()))
    expected = hidden_states(backend, Chunk(TOKENS[:9], 0, [0], [], hidden_rows=1))
    with pytest.raises(ValueError, match=message):
        backend.step([], [Chunk([3] * 8, 0, [0], []), chunk])
    np.testing.assert_array_equal(hidden_states(backend, Chunk(TOKENS[8:9], 8, [0], [], hidden_rows=1)), expected)


def test_steps_and_costs_are_sized_by_the_experts_that_a_token_uses(backend_of):
    def info_with(**experts):
        parts = Parts()
        return backend_of(parts.model(Block(None, parts.attention()), Block(None, parts.experts(**experts)))).info

    dense = info_with(count=2, top_k=2)
    sparse = info_with(count=24, top_k=2)
    assert (dense.max_step_tokens, dense.min_step_work) == (256, 32)
    assert 9 * 32 < sparse.min_step_work < 12 * 32  # attention's weights are read by every token
    assert sparse.max_step_tokens == pytest.approx(2 * sparse.min_step_work, abs=1)
    assert sparse.draw_cost == pytest.approx(dense.draw_cost, rel=0.05)
