"""Paged attention against NumPy in float64."""

import numpy as np
import pytest

from headrace.backends.cpu import kernels

pytestmark = pytest.mark.usefixtures("instruction_set")

ROWS = 256
SHAPES = [(9, 3, 64), (2, 2, 128), (7, 1, 80), (4, 2, 6)]  # heads, KV heads, head size


class Layer:
    """One attention layer, fed from tables of queries, keys and values that are indexed by token."""

    def __init__(self, shape, window=0, threads=2, normed=False):
        self.heads, self.kv_heads, self.size = shape
        self.window = window
        rng = np.random.default_rng(0)
        self.tables = [rng.standard_normal((400, n, self.size)) for n in (self.heads, self.kv_heads, self.kv_heads)]
        self.tables[0] *= 2
        self.tables[2] *= np.exp(rng.standard_normal((400, 1, 1)))
        self.frequencies = (1000.0 ** -np.linspace(0, 1, self.size // 2)).astype(np.float32)
        self.norm = rng.uniform(0.5, 1.5, self.size) if normed else None

        self.pool, self.cache = kernels.ThreadPool(threads), kernels.KvCache(100, 2, self.kv_heads, self.size)
        self.inputs = [kernels.Buffer(ROWS, table[0].size) for table in self.tables]
        self.output, angles = kernels.Buffer(ROWS, self.heads * self.size), kernels.Buffer(ROWS, self.size)
        norm = (self.norm.tolist(), 1e-6) if normed else ()
        queries, keys = (kernels.RotaryHeads(buffer, angles, *norm) for buffer in self.inputs[:2])
        self.program = kernels.Program(
            [
                kernels.RopeAngles(self.frequencies.tolist(), 1.1, angles),
                kernels.StoreKv(self.cache, 1, keys, self.inputs[2]),
                kernels.Attend(self.cache, 1, queries, self.output, window),
            ]
        )

    def run(self, *chunks):
        """Each chunk is (tokens, start, pages)."""
        batch, tokens = kernels.Batch(), [token for chunk in chunks for token in chunk[0]]
        for chunk in chunks:
            batch.add(*chunk, 0)
        for buffer, table in zip(self.inputs, self.tables, strict=True):
            buffer.array()[: len(tokens)] = table[tokens].reshape(len(tokens), -1)
        self.program.run(self.pool, batch)
        return self.output.array()[: len(tokens)].copy()

    def reference(self, tokens):
        at = np.arange(len(tokens))
        turn = 1.1 * np.exp(1j * at[:, None, None] * self.frequencies.astype(float))

        def rotated(x):
            if self.norm is not None:
                x = x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * self.norm
            return (x[..., : self.size // 2] + 1j * x[..., self.size // 2 :]) * turn

        queries, keys, values = (table[tokens] for table in self.tables)
        keys, values = (x.repeat(self.heads // self.kv_heads, axis=1) for x in (rotated(keys), values))
        scores = np.einsum("qhd,khd->hqk", rotated(queries), keys.conj()).real / np.sqrt(self.size)
        distance = at[:, None] - at
        scores[:, (distance < 0) | (distance >= (self.window or len(tokens)))] = -np.inf
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        return np.einsum("hqk,khd->qhd", weights, values).reshape(len(tokens), -1)


def assert_close(actual, expected, share=2e-3):
    assert (abs(actual - expected) <= share * abs(expected).max(1, keepdims=True)).all()


@pytest.mark.parametrize("window,normed", [(0, False), (1, False), (37, True), (64, False)])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_attention_matches_numpy(shape, window, normed):
    layer, tokens = Layer(shape, window, normed=normed), list(range(203))
    assert_close(layer.run((tokens, 0, list(range(90, 70, -1)))), layer.reference(tokens))


@pytest.mark.parametrize("window", [0, 70])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_sharing_pages_and_cutting_chunks_change_no_bit(shape, window):
    prefix, shared, copied = list(range(150)), list(range(9)), 9
    forks = [prefix + list(range(200 + 50 * i, 200 + 50 * i + count)) for i, count in enumerate([1, 47, 5, 2])]
    alone = [Layer(shape, window, threads=1).run((fork, 0, list(range(13))))[150:] for fork in forks]

    layer = Layer(shape, window, threads=3)
    for start, end in [(0, 1), (1, 64), (64, 77), (77, 150)]:
        layer.run((prefix[start:end], start, [*shared, copied]))
    tables = [shared + list(range(90 - 10 * i, 94 - 10 * i)) for i in range(len(forks))]
    layer.cache.copy_pages(layer.pool, [(copied, table[len(shared)]) for table in tables])
    chunks = [(fork[150:], 150, table) for fork, table in zip(forks, tables, strict=True)]
    together = layer.run(*chunks[:2], ([7, 8, 9], 0, [20]), *chunks[2:])
    np.testing.assert_array_equal(np.delete(together, [48, 49, 50], axis=0), np.concatenate(alone))


def test_equal_extreme_values_do_not_overflow_the_integer_sums():
    layer, tokens = Layer((1, 1, 64)), list(range(128))
    layer.tables[0][:], layer.tables[2][:] = 0, -3e4
    assert_close(layer.run((tokens, 0, list(range(8)))), np.full((128, 64), -3e4), 3e-4)


def test_values_of_zero_give_zero():
    layer = Layer((2, 1, 16))
    layer.tables[2][:] = 0
    assert not layer.run((list(range(70)), 0, list(range(5)))).any()


def test_stale_slots_that_are_not_finite_are_ignored():
    layer = Layer((9, 3, 64))
    clean = layer.run(([1, 2, 3], 0, [0]))
    for table in layer.tables:
        table[399] = np.nan
    layer.run(([399] * 16, 0, [0]))
    np.testing.assert_array_equal(layer.run(([1, 2, 3], 0, [0])), clean)


@pytest.mark.parametrize(
    "chunk,message",
    [
        (([1], 16, [0]), "too short"),
        (([1], 0, [100]), "not there"),
        (([1], 0, [-1]), "not there"),
        (([1], -1, [0]), "start"),
    ],
)
def test_bad_page_tables_are_refused(chunk, message):
    with pytest.raises(ValueError, match=message):
        Layer((2, 1, 16)).run(chunk)


def test_a_copy_outside_the_cache_is_refused():
    layer = Layer((2, 1, 16))
    with pytest.raises(ValueError, match="not there"):
        layer.cache.copy_pages(layer.pool, [(0, 100)])
