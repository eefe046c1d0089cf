"""Bidirectional attention against NumPy in float64."""

import numpy as np
import pytest

from headrace.backends.cpu import kernels

pytestmark = pytest.mark.usefixtures("instruction_set")

LENGTHS = [1, 12, 2, 8, 17, 64, 65, 300, 33]
ROWS = sum(LENGTHS)
SHAPES = [(3, 3, 32), (2, 2, 64), (4, 2, 26)]  # heads, KV heads, head size
SCALE = 0.4


class Layer:
    def __init__(self, shape, turned=False, reach=None, threads=2):
        self.heads, self.kv_heads, self.size = shape
        rng = np.random.default_rng(0)
        self.tables = [rng.standard_normal((ROWS, n, self.size)) for n in (self.heads, self.kv_heads, self.kv_heads)]
        self.frequencies = (1000.0 ** -np.linspace(0, 1, self.size // 2 if turned else 0)).astype(np.float32)
        self.bias = None if reach is None else 2 * rng.standard_normal((self.heads, 2 * reach + 1))

        self.pool = kernels.ThreadPool(threads)
        self.inputs = [kernels.Buffer(ROWS, table[0].size) for table in self.tables]
        self.output = kernels.Buffer(ROWS, self.heads * self.size)
        angles = kernels.Buffer(ROWS, self.size) if turned else None
        queries, keys = (kernels.Heads(buffer, self.size, angles) for buffer in self.inputs[:2])
        values = kernels.Heads(self.inputs[2], self.size)
        bias = [] if self.bias is None else self.bias.ravel().tolist()
        ops = [kernels.RopeAngles(self.frequencies.tolist(), 1.0, angles)] if turned else []
        self.program = kernels.Program([*ops, kernels.AttendBothWays(queries, keys, values, SCALE, bias, self.output)])

    def run(self, inputs, start=0):
        batch = kernels.Batch()
        for tokens in inputs:
            batch.add(tokens, start, [], len(tokens))
        tokens = np.concatenate(inputs)
        for buffer, table in zip(self.inputs, self.tables, strict=True):
            buffer.array()[: len(tokens)] = table[tokens].reshape(len(tokens), -1)
        self.program.run(self.pool, batch)
        return self.output.array()[: len(tokens)].copy()

    def reference(self, tokens):
        at = np.arange(len(tokens))
        queries, keys, values = (table[tokens].transpose(1, 0, 2) for table in self.tables)
        if half := len(self.frequencies):
            turn = np.exp(1j * at[:, None] * self.frequencies.astype(float))
            queries, keys = ((x[..., :half] + 1j * x[..., half:]) * turn for x in (queries, keys))
        keys, values = (x.repeat(self.heads // self.kv_heads, axis=0) for x in (keys, values))
        scores = SCALE * (queries @ keys.conj().transpose(0, 2, 1)).real
        if self.bias is not None:
            reach = self.bias.shape[1] // 2
            scores += self.bias[:, reach + np.clip(at - at[:, None], -reach, reach)]
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        return (weights @ values).transpose(1, 0, 2).reshape(len(tokens), -1)


def packed_inputs():
    return [part.tolist() for part in np.split(np.arange(ROWS), np.cumsum(LENGTHS)[:-1])]


@pytest.mark.parametrize("turned,reach", [(False, None), (True, None), (False, 5), (True, 128)])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_packed_inputs_match_numpy(shape, turned, reach):
    layer, inputs = Layer(shape, turned, reach), packed_inputs()
    expected = np.concatenate([layer.reference(tokens) for tokens in inputs])
    np.testing.assert_allclose(layer.run(inputs), expected, atol=2e-4 if turned else 2e-5)


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_an_input_gives_the_same_bits_alone_and_in_any_batch(shape, threads):
    inputs = packed_inputs()[::-1]
    single = Layer(shape, turned=True, reach=20, threads=1)
    alone = np.concatenate([single.run([tokens]) for tokens in inputs])
    np.testing.assert_array_equal(Layer(shape, turned=True, reach=20, threads=threads).run(inputs), alone)


def test_an_input_that_is_not_finite_spoils_no_other():
    layer = Layer((3, 3, 26), threads=1)
    clean = layer.run([[1, 2, 3]])
    for table in layer.tables:
        table[0] = np.nan
    np.testing.assert_array_equal(layer.run([[0] * 20, [1, 2, 3], [0]])[20:23], clean)


def test_a_part_of_an_input_is_refused():
    with pytest.raises(ValueError, match="whole"):
        Layer((2, 2, 16)).run([[1, 2]], start=3)
