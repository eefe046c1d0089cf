"""Matrix products against NumPy in float64."""

import functools

import numpy as np
import pytest

from headrace.backends.cpu import kernels
from headrace.checkpoints.weights import Factor, QuantizedForm, QuantizedRows
from tests.support.backends.matrices import FORMS, FULL, QUANTIZED, MemoryMatrix, buffer_of, loaded, stored_matrix

pytestmark = pytest.mark.usefixtures("instruction_set")

SHAPES = [(1, 1), (33, 70), (95, 257), (64, 512)]


def random_matrix(name, shape, exact=False):
    """The packed matrix, and the weights that it stands for."""
    matrix = stored_matrix(name, shape, np.random.default_rng(1))
    return loaded([matrix], keep_floats=name != "int8", exact=[matrix] if exact else [])[matrix], matrix.values


def linear_of(source, matrix, sink, bias=(), order=()):
    return kernels.Linear(source, kernels.Projections([kernels.Projection(matrix, sink, bias)], order))


def multiply(packed, outputs, inputs, threads=2, bias=(), start=None, scale=1.0, **steps):
    out = buffer_of(np.full((len(inputs), outputs), np.nan) if start is None else start)
    source = kernels.RowSource(buffer_of(inputs), **steps)
    sink = kernels.RowSink(out, scale, adds=start is not None)
    order = () if packed.order is None else packed.order.tolist()
    linear_of(source, packed.native, sink, bias, order).apply(kernels.ThreadPool(threads), 0, len(inputs))
    return out.array()


def assert_close(actual, inputs, weights, share):
    """Within a share of the size that each sum would have with random signs."""
    assert (abs(actual - inputs @ weights.T) <= share * np.sqrt(inputs**2 @ weights.T**2)).all()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", FORMS)
def test_products_match_numpy(name, shape):
    packed, weights = random_matrix(name, shape)
    # Every block holds the extreme code, so rounding to 8 bits is exact and only the rotation loses anything.
    inputs = np.random.default_rng(2).choice([-127.0, 127.0, 127.0, -127.0, 0.0], (13, shape[1])) * 0.25
    assert_close(multiply(packed, shape[0], inputs), inputs, weights, 0.05 if name == "int8" else 1e-5)


@pytest.mark.parametrize("name", FORMS)
def test_a_row_gives_the_same_bits_in_any_batch_on_any_threads(name):
    packed, weights = random_matrix(name, (431, 257))  # enough panels for few rows to take several at once
    rng = np.random.default_rng(2)
    inputs, start, bias = rng.standard_normal((41, 257)), rng.standard_normal((41, 431)), rng.standard_normal(431)
    together = multiply(packed, 431, inputs, 3, bias.tolist(), start)
    assert_close(together - bias - start, inputs, weights, 0.05)
    for count in range(1, 9):
        alone = multiply(packed, 431, inputs[-count:], 1, bias.tolist(), start[-count:])
        np.testing.assert_array_equal(alone, together[-count:])


@pytest.mark.parametrize("width", [1, 64, 130])  # one block, and even and odd numbers of them
@pytest.mark.parametrize("name", FORMS)
def test_every_ragged_number_of_rows_gives_the_bits_of_one_row_at_a_time(name, width):
    packed, _ = random_matrix(name, (37, width))
    inputs, pool = np.random.default_rng(2).standard_normal((300, width)), kernels.ThreadPool(1)
    out = kernels.Buffer(300, 37)
    order = () if packed.order is None else packed.order.tolist()
    linear = linear_of(kernels.RowSource(buffer_of(inputs)), packed.native, kernels.RowSink(out), order=order)
    alone = []
    for row in range(300):
        linear.apply(pool, row, 1)
        alone.append(out.array()[0].copy())
    for count in [*range(2, 50), 64, 65, 128, 129, 257, 300]:
        out.array()[:] = np.nan
        linear.apply(pool, 0, count)
        np.testing.assert_array_equal(out.array()[:count], alone[:count])
        assert np.isnan(out.array()[count:]).all()


@pytest.mark.parametrize("name", ["int8", "q8_0", "q4_0", "q4_k", "mxfp4", "a table of bytes"])
def test_a_band_of_rows_matches_numpy_after_another_kind_has_shaped_the_tile_registers(name):
    inputs = np.random.default_rng(2).standard_normal((131, 257))
    for each in ("q8_0" if name == "int8" else "int8", name):
        packed, weights = random_matrix(each, (95, 257))
        assert_close(multiply(packed, 95, inputs, threads=1), inputs, weights, 0.08)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_codes_do_not_saturate(bits, sign):
    codes, scale = np.full((32, 64), (1 << bits) - 1, np.uint8), Factor(np.ones((32, 2), np.float32))
    matrix = MemoryMatrix((32, 64), QuantizedForm(bits, 0, 32, FULL), QuantizedRows(codes, scale))
    weights = loaded([matrix])
    assert (multiply(weights[matrix], 32, np.full((7, 64), sign * 127)) == sign * 127 * 64 * ((1 << bits) - 1)).all()


@pytest.mark.parametrize("largest", [12, 16, 17, 127])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_values_of_a_table_do_not_saturate(largest, sign):
    codes = np.tile(np.uint8([[0], [15]]), (16, 64))
    form = QuantizedForm(4, 0, 32, FULL, table=(-largest, *[0] * 14, largest))
    matrix = MemoryMatrix((32, 64), form, QuantizedRows(codes, Factor(np.ones((32, 2), np.float32))))
    weights = loaded([matrix])
    products = multiply(weights[matrix], 32, np.full((7, 64), sign * 127))
    assert (products == sign * 127 * 64 * np.tile([-largest, largest], 16)).all()


@pytest.mark.parametrize(("name", "bits"), [("mxfp4", 4.25), ("nvfp4", 4.5), ("a table of bytes", 4.3125)])
def test_codes_with_a_table_stay_4_bits_in_memory(name, bits):
    packed, weights = random_matrix(name, (64, 2048))
    assert bits <= 8 * packed.layout.bytes() / weights.size < bits + 0.07  # and each row's few float32


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_matrix_that_must_be_exact_rounds_no_input(name):
    packed, weights = random_matrix(name, (33, 70), exact=True)
    inputs = np.random.default_rng(2).standard_normal((3, 70))
    assert_close(multiply(packed, 33, inputs), inputs, weights, 1e-5)


def test_no_pattern_of_rotated_values_overflows():
    """Each row is, once rotated, some equal values among zeros: the shapes that fill a 16-bit sum soonest."""
    rotation = functools.reduce(np.kron, [[[1, 1], [1, -1]]] * 6) / 8
    places = np.arange(64)
    patterns = [places < count for count in (1, 2, 4, 8, 16, 64)]
    patterns += [(places < count) & (places & 2 == half) for count in (8, 16) for half in (0, 2)]
    rows = np.float32([sign * pattern @ rotation for pattern in patterns for sign in (1, -1)])
    matrix = MemoryMatrix(rows.shape, "float32", rows)
    weights = loaded([matrix])
    np.testing.assert_allclose(multiply(weights[matrix], len(rows), rows), rows @ rows.T, rtol=0.02, atol=1e-4)


def test_gate_norm_bias_scale_and_residual_are_applied():
    rng = np.random.default_rng(3)
    packed, weights = random_matrix("float32", (33, 70))
    up, gate, start = rng.standard_normal((5, 70)), 4 * rng.standard_normal((5, 70)), rng.standard_normal((5, 33))
    gate[0, :2] = -300, 300
    norm, bias = rng.uniform(0.5, 2, 70), rng.standard_normal(33)
    x = up * gate / (1 + np.exp(-gate))
    x = x / np.sqrt((x**2).mean(1, keepdims=True) + 0.1) * norm
    silu = kernels.Activation(kernels.ActivationKind.silu)
    steps = {"gate": buffer_of(gate), "activation": silu, "norm": kernels.Norm(norm.tolist(), [], 0.1)}
    actual = multiply(packed, 33, up, bias=bias.tolist(), start=start, scale=0.3, **steps)
    np.testing.assert_allclose(actual, 0.3 * (x @ weights.T + bias) + start, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in FORMS if name not in ("shuffled groups", "4-bit groups of 24")])
def test_embedding_rows_come_back_out_of_the_packed_matrix(name):
    packed, weights = random_matrix(name, (95, 257))
    out, batch, tokens = kernels.Buffer(5, 257), kernels.Batch(), [94, 0, 31, 32, 0]
    batch.add(tokens, 0, [0], 0)
    kernels.Program([kernels.Embed(packed.native, out)]).run(kernels.ThreadPool(2), batch)
    error = np.linalg.norm(out.array() - weights[tokens]) / np.linalg.norm(weights[tokens])
    assert error < (0.01 if name == "int8" else 1e-6)  # steps of 3 sigma / 127 leave 0.7%


def test_wrong_shapes_and_indices_are_refused():
    packed, _ = random_matrix("q4_0", (33, 64))
    matrix, pool, source, out = packed.native, kernels.ThreadPool(1), kernels.Buffer(4, 64), kernels.Buffer(4, 33)
    linear = linear_of(kernels.RowSource(source), matrix, kernels.RowSink(out))
    batch = kernels.Batch()
    batch.add([33], 0, [0], 0)
    for message, call in [
        ("too few rows", lambda: linear.apply(pool, 1, 4)),
        ("not in the matrix", lambda: matrix.write_codes(32, np.zeros((2, 64), np.uint8))),
        ("not in the matrix", lambda: matrix.write_codes(-1, np.zeros((2, 64), np.uint8))),
        ("wrong width", lambda: matrix.write_codes(0, np.zeros((2, 63), np.uint8))),
        ("wrong type", lambda: matrix.write_factor(False, 0, np.zeros((2, 2), np.float32), None)),
        ("no such factor", lambda: matrix.write_factor(True, 0, np.zeros((2, 2), np.float16), None)),
        ("does not hold", lambda: matrix.write_floats(0, np.zeros((2, 64), np.float32))),
        ("input's width", lambda: linear_of(kernels.RowSource(out), matrix, kernels.RowSink(out))),
        ("output's width", lambda: linear_of(kernels.RowSource(source), matrix, kernels.RowSink(source))),
        ("not there", lambda: linear_of(kernels.RowSource(source), matrix, kernels.RowSink(out), order=[64] * 64)),
        ("vocabulary", lambda: kernels.Program([kernels.Embed(matrix, source)]).run(pool, batch)),
        ("arena is full", lambda: kernels.Matrix(packed.layout, kernels.Arena(64))),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
