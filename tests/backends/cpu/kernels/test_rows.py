"""Activations and norms against NumPy in float64."""

import numpy as np
import pytest

from headrace.backends.cpu import kernels
from headrace.backends.cpu.builder import Sink, Source
from headrace.models.blocks import ClampedGate, LayerNorm, RmsNorm
from tests.support.backends.block_maths import ACTIVATIONS, gated, normed, sigmoid
from tests.support.backends.matrices import buffer_of

pytestmark = pytest.mark.usefixtures("instruction_set")


def stored(source):
    rows, width = source.buffer.array().shape
    out = kernels.Buffer(rows, width)
    kernels.Transfer(source.native(), Sink(out).native()).apply(kernels.ThreadPool(2), 0, rows)
    return out.array()


@pytest.mark.parametrize("activation", [*ACTIVATIONS, ClampedGate(7.0, 1.702)], ids=str)
def test_activations_are_right_everywhere(activation):
    gate = np.float32([[*np.linspace(-12, 12, 2001), -1e6, -300, -40, 40, 300, 1e6]])
    up = np.random.default_rng(0).uniform(-9, 9, gate.shape).astype(np.float32)
    expected = gated(activation, gate.astype(float), up.astype(float))
    np.testing.assert_allclose(stored(Source(buffer_of(up), buffer_of(gate), activation)), expected, 2e-6, 1e-5)
    alone = gated(activation, gate.astype(float), np.ones(1))
    np.testing.assert_allclose(stored(Source(buffer_of(gate), activation=activation)), alone, 2e-6, 1e-6)


def test_a_gate_of_one_column_gates_all():
    rng = np.random.default_rng(0)
    x, gate = rng.standard_normal((5, 70)), rng.standard_normal((5, 1))
    np.testing.assert_allclose(stored(Source(buffer_of(x), buffer_of(gate), "sigmoid")), x * sigmoid(gate), atol=1e-6)


@pytest.mark.parametrize("width", [1, 7, 64, 70, 384])
def test_norms_count_only_the_real_columns(width):
    rng = np.random.default_rng(0)
    x = np.float32(rng.standard_normal((9, width)) + 100)  # a mean that would swamp a variance taken in one pass
    weight, bias = np.float32(rng.uniform(0.5, 2, (2, width)))
    for norm in (RmsNorm(weight, 0.1), LayerNorm(weight, bias, 0.1)):
        np.testing.assert_allclose(stored(Source(buffer_of(x), norm=norm)), normed(norm, x.astype(float)), atol=1e-4)


def test_a_row_that_is_not_finite_leaves_nothing_behind_in_the_padding():
    norm = RmsNorm(np.ones(70, np.float32), 0.0)
    rows = buffer_of(np.full((1, 70), np.nan))
    in_place = kernels.Transfer(Source(rows, norm=norm).native(), Sink(rows).native())
    in_place.apply(kernels.ThreadPool(1), 0, 1)
    rows.array()[:] = 2
    in_place.apply(kernels.ThreadPool(1), 0, 1)
    np.testing.assert_allclose(rows.array(), 1, 1e-6)
