"""Mixtures of experts against NumPy in float64, and against themselves in other batches."""

from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest

from headrace.backends.cpu import kernels
from headrace.backends.cpu.builder import Builder, Sink, Source
from headrace.backends.cpu.exact import sensitive_matrices
from headrace.backends.cpu.experts import add_experts
from headrace.models.blocks import Block, Embedding, Experts, Linear, Mlp, Model, Router
from tests.support.backends.block_maths import mixture_of
from tests.support.backends.matrices import loaded, stored_matrix

pytestmark = pytest.mark.usefixtures("instruction_set")

WIDTH, UNITS, EXPERTS, ROWS = 200, 128, 11, 50
INPUTS = np.random.default_rng(1).standard_normal((ROWS, WIDTH))
UNEVEN = np.random.default_rng(2).uniform(0, 0.3, EXPERTS).astype(np.float32)


def random_mixture(*forms, top_k=3, router_form="float32", **routing):
    """The experts' matrices take the forms in turn."""
    rng = np.random.default_rng(0)
    turns = cycle(forms)

    def linear(outputs, inputs, form=None):
        bias = rng.standard_normal(outputs, np.float32) / 4
        return Linear(stored_matrix(form or next(turns), (outputs, inputs), rng), bias)

    experts = [Mlp(linear(UNITS, WIDTH), linear(UNITS, WIDTH), linear(WIDTH, UNITS)) for _ in range(EXPERTS)]
    return Experts(Router(linear(EXPERTS, WIDTH, router_form), top_k, **routing), tuple(experts))


class Layer:
    def __init__(self, mixture, keep_floats=True):
        model = Model(Embedding(mixture.router.logits.weight), [Block(None, mixture)], None, None, ROWS)
        builder = Builder(model, loaded(model.matrices, keep_floats, sensitive_matrices(model)), ROWS)
        self._rows = builder.buffer("rows", WIDTH)
        add_experts(builder, mixture, {}, Source(self._rows), Sink(self._rows))
        self.op_names = [name for name, _ in builder.ops]
        self._program = builder.finish()

    def __call__(self, inputs, threads=2):
        batch = kernels.Batch()
        batch.add([0] * len(inputs), 0, [], len(inputs))
        self._rows.array()[: len(inputs)] = inputs
        self._program.run(kernels.ThreadPool(threads), batch)
        return self._rows.array()[: len(inputs)].copy()


@pytest.mark.parametrize(
    "routing",
    [
        {},
        {"top_k": 1},
        {"top_k": EXPERTS},
        {"normalizes": False, "gains": UNEVEN},
        {"scoring": "sigmoid", "choice_bias": UNEVEN, "gains": 2 + UNEVEN},
        {"scoring": "sigmoid", "normalizes": False},
        {"router_form": "q4_0"},
    ],
    ids=lambda routing: " ".join(routing),
)
def test_each_way_of_routing(routing):
    mixture = random_mixture("float32", **routing)
    np.testing.assert_allclose(Layer(mixture)(INPUTS), mixture_of(mixture, INPUTS), atol=1e-4)


def test_of_equal_scores_the_lower_number_wins():
    mixture = random_mixture("float32")
    mixture = replace(mixture, router=replace(mixture.router, logits=Linear(mixture.router.logits.weight)))
    zeros = np.zeros((1, WIDTH))
    np.testing.assert_allclose(Layer(mixture)(zeros), mixture_of(mixture, zeros), atol=1e-5)


@pytest.mark.parametrize(
    "forms", ["bfloat16", "int8", "q8_0", "q4_k", "mxfp4", "shuffled groups", "q8_0,q4_0,int8,q6_k"]
)
def test_a_row_gives_the_same_bits_in_any_batch_on_any_threads(forms):
    mixture = random_mixture(*forms.split(","))
    layer = Layer(mixture, keep_floats=forms == "bfloat16")
    together = layer(INPUTS, threads=3)
    expected = mixture_of(mixture, INPUTS)
    assert (np.linalg.norm(together - expected, axis=1) < 0.04 * np.linalg.norm(expected, axis=1)).all()
    for count in (1, 2, 3, 7, 20):
        np.testing.assert_array_equal(layer(INPUTS[-count:], threads=1), together[-count:])


def test_all_experts_share_one_operation():
    names = Layer(random_mixture("q8_0")).op_names
    assert names == ["router", "router", "experts", "experts_sum"]


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_a_row_that_is_not_finite_spoils_no_other(scoring):
    layer = Layer(random_mixture("int8", scoring=scoring), keep_floats=False)
    clean = layer(INPUTS)
    spoilt = INPUTS.copy()
    spoilt[::2] = np.nan
    result = layer(spoilt)
    assert np.isnan(result[::2]).all()
    np.testing.assert_array_equal(result[1::2], clean[1::2])
    np.testing.assert_array_equal(layer(INPUTS), clean)


def test_wrong_shapes_are_refused():
    routes = kernels.Routes(2, 1, 4)
    matrix = stored_matrix("q4_0", (8, 32), np.random.default_rng(0))
    native = loaded([matrix])[matrix].native
    source = kernels.RowSource(kernels.Buffer(4, 32))
    results = kernels.Buffer(routes.max_slots, 8)
    short = kernels.RowSink(kernels.Buffer(4, 8))
    group = kernels.Projections([kernels.Projection(native, kernels.RowSink(results))])
    cramped = kernels.Projections([kernels.Projection(native, short)])
    unrouted = kernels.Program([kernels.SumRouted(routes, results, short)])
    batch = kernels.Batch()
    batch.add([0], 0, [], 0)
    for message, call in [
        ("at most all", lambda: kernels.Routes(2, 3, 4)),
        ("number of groups", lambda: kernels.GatheredLinear(routes, source, False, [group])),
        ("needs a matrix", lambda: kernels.GatheredLinear(routes, source, False, [None, None])),
        ("input has too few rows", lambda: kernels.GatheredLinear(routes, source, True, [group, group])),
        ("output has too few rows", lambda: kernels.GatheredLinear(routes, source, False, [group, cramped])),
        ("one logit", lambda: kernels.ChooseExperts(results, kernels.RoutingRule(True, [0, 0], True, [1, 1]), routes)),
        ("not those of the batch", lambda: unrouted.run(kernels.ThreadPool(1), batch)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
