"""What adapters add to products, against NumPy in float64, at widths that are no multiple of a vector."""

import numpy as np
import pytest

from headrace.backends.cpu import kernels

pytestmark = pytest.mark.usefixtures("instruction_set")

INPUTS = 75
WIDTHS = (1, 45, 100)
RANKS_BY_PLACE = ((3, 0, 17), (16, 5, 1))
SCALE = 0.5
GAIN = 3.0


class Case:
    def __init__(self, rows):
        random = np.random.default_rng(0)
        self.inputs = kernels.Buffer(len(rows), INPUTS)
        self.inputs.array()[:] = rows
        self.outputs = [kernels.Buffer(len(rows), width) for width in WIDTHS]
        sinks = [kernels.RowSink(buffer, SCALE) for buffer in self.outputs]
        self.op = kernels.AddLowRank(kernels.RowSource(self.inputs), sinks, 3)
        self.updates = []
        arena = kernels.Arena(1 << 20)
        for place, ranks in enumerate(RANKS_BY_PLACE):
            downs = [random.standard_normal((rank, INPUTS)).astype(np.float16) for rank in ranks]
            ups = [random.standard_normal(shape).astype(np.float16) for shape in zip(WIDTHS, ranks, strict=True)]
            down = kernels.ThinMatrix(np.concatenate(downs), arena)
            packed = [
                kernels.UpProjection(at, kernels.ThinMatrix(up, arena), GAIN) for at, up in enumerate(ups) if up.size
            ]
            self.op.set(place, kernels.LowRank(down, packed))
            self.updates.append(np.concatenate([up.astype(float) @ down for up, down in zip(ups, downs, strict=True)]))

    def added(self, places, threads=1):
        batch = kernels.Batch()
        for place in places:
            batch.add([0], 0, [], 1, adapter=place)
        for buffer in self.outputs:
            buffer.array()[:] = 1
        kernels.Program([self.op]).run(kernels.ThreadPool(threads), batch)
        return np.concatenate([buffer.array() for buffer in self.outputs], axis=1) - 1


def test_each_row_gets_its_own_adapter_and_the_same_bits_as_alone():
    places = [0, 1, None, 2, 0] * 5 + [1] * 4  # the last place is empty
    rows = np.random.default_rng(1).standard_normal((len(places), INPUTS), np.float32)
    case = Case(rows)
    together = case.added(places, threads=3)
    for row, place, actual in zip(rows, places, together, strict=True):
        expected = SCALE * GAIN * case.updates[place] @ row if place in (0, 1) else 0
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-3)
        np.testing.assert_array_equal(actual, Case(row[None]).added([place])[0])


def test_what_does_not_fit_is_refused():
    case = Case(np.zeros((1, INPUTS)))
    arena = kernels.Arena(1 << 16)

    def matrix(outputs, inputs):
        return kernels.ThinMatrix(np.zeros((outputs, inputs), np.float16), arena)

    for down, sink, up in [((4, 74), 0, (1, 4)), ((4, 75), 3, (1, 4)), ((4, 75), 1, (44, 4)), ((4, 75), 0, (1, 5))]:
        with pytest.raises(ValueError):
            case.op.set(0, kernels.LowRank(matrix(*down), [kernels.UpProjection(sink, matrix(*up), 1.0)]))
    with pytest.raises(ValueError, match="no such place"):
        case.op.set(3, None)
    with pytest.raises(IndexError):
        case.added([3])
    with pytest.raises(ValueError, match="an input too"):
        kernels.AddLowRank(kernels.RowSource(case.inputs), [kernels.RowSink(case.inputs)], 1)
