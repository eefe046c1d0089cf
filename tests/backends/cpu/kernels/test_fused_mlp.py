"""A fused MLP against its two products run one after the other."""

import numpy as np
import pytest

from headrace.backends.cpu import kernels
from tests.support.backends.matrices import buffer_of, loaded, stored_matrix

pytestmark = pytest.mark.usefixtures("instruction_set")

WIDTH, ROWS = 70, 270


def packed(form, shape, rng):
    matrix = stored_matrix(form, shape, rng)
    return loaded([matrix], keep_floats=form != "int8")[matrix].native


class Parts:
    def __init__(
        self,
        up_form="int8",
        down_form="int8",
        units=192,
        has_gate=True,
        norm=None,
        order=(),
        adds=False,
        spoilt_unit=-1,
    ):
        rng = np.random.default_rng(0)
        self.start = rng.standard_normal((ROWS, WIDTH))
        self.rows = buffer_of(self.start)
        values, gate = kernels.Buffer(ROWS, units), kernels.Buffer(ROWS, units) if has_gate else None
        ups = [
            kernels.Projection(
                packed(up_form, (units, WIDTH), rng),
                kernels.RowSink(buffer, adds=adds),
                np.where(np.arange(units) == spoilt_unit, np.nan, rng.standard_normal(units)).tolist(),
            )
            for buffer in (gate, values)
            if buffer is not None
        ]
        down = kernels.Projection(packed(down_form, (WIDTH, units), rng), kernels.RowSink(self.rows, 0.5, True))
        activation = kernels.Activation(kernels.ActivationKind["silu" if has_gate else "gelu"])
        self.up = kernels.Linear(kernels.RowSource(self.rows), kernels.Projections(ups))
        self.down = kernels.Linear(
            kernels.RowSource(values, gate, activation, norm), kernels.Projections([down], order)
        )

    def result(self, ops, rows, pool):
        self.rows.array()[:] = self.start
        batch = kernels.Batch()
        batch.add([0] * rows, 0, [], 0)
        kernels.Program(ops).run(pool, batch)
        return self.rows.array().copy()


@pytest.mark.parametrize("has_gate", [True, False])
@pytest.mark.parametrize(
    "forms", ["int8,int8", "q8_0,q8_0", "q4_k,q6_k", "mxfp4,bfloat16", "float16,q4_0", "q5_1,nvfp4"]
)
def test_it_gives_the_bits_of_its_two_products(forms, has_gate):
    parts = Parts(*forms.split(","), has_gate=has_gate)
    fused, one, three = kernels.FusedMlp(parts.up, parts.down), kernels.ThreadPool(1), kernels.ThreadPool(3)
    for rows in (1, 3, 7, 16, 17, 41, 128, ROWS):
        expected = parts.result([parts.up, parts.down], rows, one)
        assert np.isfinite(expected).all()
        for pool in (one, three):
            np.testing.assert_array_equal(parts.result([fused], rows, pool), expected)


@pytest.mark.parametrize("obstacle", ["part of a strip", "a norm", "an order", "a sum"])
def test_what_cannot_be_fused_is_refused(obstacle):
    settings = {
        "part of a strip": {"units": 160},
        "a norm": {"norm": kernels.Norm([1.0] * 192, [], 1e-5)},
        "an order": {"order": list(reversed(range(192)))},
        "a sum": {"adds": True},
    }
    parts = Parts(**settings[obstacle])
    assert not kernels.FusedMlp.fits(parts.up, parts.down)
    with pytest.raises(ValueError, match="can be fused"):
        kernels.FusedMlp(parts.up, parts.down)


@pytest.mark.parametrize("form", ["int8", "q8_0", "q6_k"])
@pytest.mark.parametrize("unit", [0, 13, 31, 70])
def test_one_unit_that_is_not_a_number_spoils_every_row_wherever_it_stands(form, unit):
    parts = Parts(down_form=form, spoilt_unit=unit)
    for ops in ([kernels.FusedMlp(parts.up, parts.down)], [parts.up, parts.down]):
        assert np.isnan(parts.result(ops, 33, kernels.ThreadPool(1))[:33]).all()
