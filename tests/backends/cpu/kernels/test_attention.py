"""Paged attention against NumPy in float64."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from headrace.backends.cpu import kernels

pytestmark = pytest.mark.usefixtures("instruction_set")

TOKENS = 400
PAGES = 300
SHAPES = [(9, 3, 64), (2, 2, 128), (7, 1, 80), (4, 2, 6)]  # heads, KV heads, head size


@dataclass(frozen=True)
class Options:
    window: int = 0
    frees: bool = False  # the pages before the window
    normed: bool = False
    normed_values: bool = False
    turned: float = 1.0  # the share of a head that RoPE turns
    scale: float | None = None
    cap: float = 0.0
    sinks: bool = False
    growth: float = 0.0


PLAIN = Options()
EVERYTHING = Options(normed=True, normed_values=True, turned=0.34, scale=0.3, cap=5.0, sinks=True, growth=0.2)


class Layer:
    """One attention layer, fed from tables of queries, keys and values that are indexed by token."""

    def __init__(self, shape, options=PLAIN, threads=2, rows=256):
        self.heads, self.kv_heads, self.size = shape
        self.options = options
        rng = np.random.default_rng(0)
        self.tables = [rng.standard_normal((TOKENS, n, self.size)) for n in (self.heads, self.kv_heads, self.kv_heads)]
        self.tables[0] *= 2
        self.tables[2] *= np.exp(rng.standard_normal((TOKENS, 1, 1)))
        self.frequencies = (1000.0 ** -np.linspace(0, 1, int(self.size * options.turned) // 2)).astype(np.float32)
        self.norm = rng.uniform(0.5, 1.5, self.size)
        self.sinks = rng.uniform(-2, 6, self.heads) if options.sinks else np.array([])
        self.scale = options.scale or self.size**-0.5

        self.pool = kernels.ThreadPool(threads)
        shapes = [(1, 10), (self.kv_heads, self.size), (2, 48)]
        self.cache = kernels.KvCache(PAGES, shapes, options.window if options.frees else 0)
        self.inputs = [kernels.Buffer(rows, table[0].size) for table in self.tables]
        self.output = kernels.Buffer(rows, self.heads * self.size)
        self.program = kernels.Program(self._operations(rows))

    def _operations(self, rows):
        options = self.options
        angles = kernels.Buffer(rows, 2 * len(self.frequencies)) if options.turned else None
        norm = (self.norm.tolist(), 1e-6)
        queries = kernels.Heads(self.inputs[0], self.size, angles, *(norm if options.normed else ()))
        keys = kernels.Heads(self.inputs[1], self.size, angles, *(norm if options.normed else ()))
        values = kernels.Heads(self.inputs[2], self.size, None, *(norm if options.normed_values else ()))
        scoring = kernels.Scoring(self.scale, options.cap, self.sinks.tolist(), options.growth, 50)
        return [
            *([kernels.RopeAngles(self.frequencies.tolist(), 1.1, angles)] if angles else []),
            kernels.StoreKv(self.cache, 1, keys, values),
            kernels.Attend(self.cache, 1, queries, scoring, self.output, options.window),
        ]

    def run(self, *chunks):
        """Each chunk is (tokens, start, pages)."""
        batch = kernels.Batch()
        for tokens, start, pages in chunks:
            freed = max(start - self.options.window + 1, 0) // kernels.PAGE_SIZE
            if self.options.frees:  # the full layers' pages are others, which this cache does not have
                batch.add(tokens, start, [PAGES + page for page in pages], 0, [-1] * freed + pages[freed:])
            else:
                batch.add(tokens, start, pages, 0)
        tokens = [token for chunk in chunks for token in chunk[0]]
        for buffer, table in zip(self.inputs, self.tables, strict=True):
            buffer.array()[: len(tokens)] = table[tokens].reshape(len(tokens), -1)
        self.program.run(self.pool, batch)
        return self.output.array()[: len(tokens)].copy()

    def reference(self, tokens, held_as=np.float64):
        options = self.options
        at = np.arange(len(tokens))
        queries, keys, values = (table[tokens] for table in self.tables)
        if options.normed:
            queries, keys = self._normed(queries), self._normed(keys)
        if options.normed_values:
            values = self._normed(values)
        queries = self._turned(queries) * (1 + options.growth * np.log1p(at // 50))[:, None, None]
        queries, keys, values = (x.astype(held_as).astype(float) for x in (queries, self._turned(keys), values))
        keys, values = (x.repeat(self.heads // self.kv_heads, axis=1) for x in (keys, values))

        scores = queries.transpose(1, 0, 2) @ keys.transpose(1, 2, 0) * self.scale
        if options.cap:
            scores = options.cap * np.tanh(scores / options.cap)
        distance = at[:, None] - at
        scores[:, (distance < 0) | (distance >= (options.window or len(tokens)))] = -np.inf
        peaks = scores.max(-1, keepdims=True)
        weights = np.exp(scores - peaks)
        sunk = np.exp(self.sinks[:, None, None] - peaks) if options.sinks else 0
        weights /= weights.sum(-1, keepdims=True) + sunk
        return (weights @ values.transpose(1, 0, 2)).transpose(1, 0, 2).reshape(len(tokens), -1)

    def _normed(self, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * self.norm

    def _turned(self, x):
        half = len(self.frequencies)
        turn = 1.1 * np.exp(1j * np.arange(len(x))[:, None, None] * self.frequencies.astype(float))
        pairs = (x[..., :half] + 1j * x[..., half : 2 * half]) * turn
        return np.concatenate([pairs.real, pairs.imag, x[..., 2 * half :]], axis=-1)


def assert_close(actual, expected, share=2e-3):
    assert (abs(actual - expected) <= share * abs(expected).max(1, keepdims=True)).all()


def assert_matches_numpy(layer):
    tokens = list(range(203))
    assert_close(layer.run((tokens, 0, list(range(90, 70, -1)))), layer.reference(tokens))


@pytest.mark.parametrize("window,normed", [(0, False), (1, False), (37, True), (64, False)])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_attention_matches_numpy(shape, window, normed):
    assert_matches_numpy(Layer(shape, Options(window, normed=normed)))


@pytest.mark.parametrize(
    "change",
    [
        {"scale": 0.02},
        {"cap": 3.0},
        {"cap": 50.0},
        {"sinks": True},
        {"sinks": True, "window": 3},
        {"turned": 0.25},
        {"turned": 0},
        {"growth": 0.3},
        {"normed_values": True},
    ],
    ids=str,
)
def test_each_option_matches_numpy(change):
    assert_matches_numpy(Layer((4, 2, 40), Options(**change)))


@pytest.mark.parametrize("size", [32, 80, 96, 256, 512])
def test_all_options_together_match_numpy_at_every_head_size(size):
    assert_matches_numpy(Layer((2, 1, size), EVERYTHING))


@pytest.mark.parametrize("size", [256, 512])
def test_unscaled_scores_of_large_heads_are_as_accurate_as_in_float16(size):
    layer = Layer((2, 1, size), Options(normed=True, normed_values=True, scale=1.0))
    tokens = list(range(203))
    exact = layer.reference(tokens)
    error = np.linalg.norm(layer.run((tokens, 0, list(range(13)))) - exact)
    assert error < 1.5 * np.linalg.norm(layer.reference(tokens, held_as=np.float16) - exact)


@pytest.mark.parametrize("options", [PLAIN, Options(70), Options(70, frees=True), EVERYTHING], ids=range(4))
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_sharing_pages_and_cutting_chunks_change_no_bit(shape, options):
    prefix, shared, copied = list(range(150)), list(range(9)), 9
    forks = [prefix + list(range(200 + 50 * i, 200 + 50 * i + count)) for i, count in enumerate([1, 47, 5, 2])]
    alone = [Layer(shape, options, threads=1).run((fork, 0, list(range(13))))[150:] for fork in forks]

    layer = Layer(shape, options, threads=3)
    for start, end in [(0, 1), (1, 64), (64, 77), (77, 150)]:
        layer.run((prefix[start:end], start, [*shared, copied]))
    tables = [shared + list(range(90 - 10 * i, 94 - 10 * i)) for i in range(len(forks))]
    layer.cache.copy_pages(layer.pool, [(copied, table[len(shared)]) for table in tables])
    chunks = [(fork[150:], 150, table) for fork, table in zip(forks, tables, strict=True)]
    together = layer.run(*chunks[:2], ([7, 8, 9], 0, [20]), *chunks[2:])
    np.testing.assert_array_equal(np.delete(together, [48, 49, 50], axis=0), np.concatenate(alone))


@pytest.mark.parametrize("options", [PLAIN, replace(EVERYTHING, window=600, frees=True)], ids=["plain", "window"])
def test_a_long_context_gives_the_same_bits_whole_and_spread_over_threads(options):
    shape, pages = (2, 1, 16), list(range(101))
    tokens = np.random.default_rng(0).integers(TOKENS, size=1600).tolist()
    layer = Layer(shape, options, threads=1, rows=len(tokens))
    whole = layer.run((tokens, 0, pages))
    assert_close(whole, layer.reference(tokens), 4e-3)

    for threads in (1, 2, 7, 64):
        layer.pool = kernels.ThreadPool(threads)
        for start, end in [(1599, 1600), (1535, 1537), (1108, 1114), (1023, 1025), (512, 513), (500, 530)]:
            np.testing.assert_array_equal(layer.run((tokens[start:end], start, pages)), whole[start:end])
        far_apart = layer.run((tokens[1590:], 1590, pages), (tokens[3:4], 3, pages), (tokens[700:701], 700, pages))
        np.testing.assert_array_equal(far_apart, whole[[*range(1590, 1600), 3, 700]])


@pytest.mark.parametrize("size", [48, 64, 144, 512])
def test_many_queries_and_one_give_the_same_bits_for_scores_far_apart(size):
    """With AMX they take different kernels. Most weights underflow, and later scores often pass all before them."""
    tokens, pages = np.random.default_rng(0).integers(TOKENS, size=600).tolist(), list(range(38))
    layer = Layer((3, 1, size), Options(scale=16 / size**0.5), rows=len(tokens))
    together = layer.run((tokens, 0, pages))
    exact = layer.reference(tokens)
    assert np.linalg.norm(together - exact) < 1.5 * np.linalg.norm(layer.reference(tokens, np.float16) - exact)

    for position in range(0, len(tokens), 37):
        alone = layer.run(([tokens[position]], position, pages))
        np.testing.assert_array_equal(alone[0], together[position])


def test_layers_that_differ_share_a_page_and_a_batch():
    shapes, windows = [(1, 32), (2, 6), (1, 32), (1, 32)], [0, 5, 5, 0]
    rng, pool = np.random.default_rng(0), kernels.ThreadPool(1)

    def operations(cache, layer, source, output, window):
        heads = kernels.Heads(source, shapes[layer][1])
        attend = kernels.Attend(cache, layer, heads, kernels.Scoring(0.2), output, window)
        return kernels.StoreKv(cache, layer, heads, heads), attend

    def run(ops):
        batch = kernels.Batch()
        batch.add([0] * 40, 0, [2, 0, 1], 0)
        kernels.Program(ops).run(pool, batch)

    shared, stores, attends, outputs, alone = kernels.KvCache(3, shapes), [], [], [], []
    for layer, (heads, size) in enumerate(shapes):
        source, output = kernels.Buffer(40, heads * size), kernels.Buffer(40, heads * size)
        source.array()[:] = rng.standard_normal(source.array().shape)
        run(operations(kernels.KvCache(3, shapes), layer, source, output, windows[layer]))
        alone.append(output.array().copy())
        outputs.append(output)
        store, attend = operations(shared, layer, source, output, windows[layer])
        stores.append(store)
        attends.append(attend)
    run(stores + attends)
    for output, expected in zip(outputs, alone, strict=True):
        np.testing.assert_array_equal(output.array(), expected)


def test_equal_extreme_values_do_not_overflow_the_integer_sums():
    layer, tokens = Layer((1, 1, 64)), list(range(128))
    layer.tables[0][:], layer.tables[2][:] = 0, -3e4
    assert_close(layer.run((tokens, 0, list(range(8)))), np.full((128, 64), -3e4), 3e-4)


@pytest.mark.parametrize("options", [PLAIN, EVERYTHING], ids=["plain", "everything"])
def test_values_of_zero_give_zero(options):
    layer = Layer((2, 1, 16), options)
    layer.tables[2][:] = 0
    assert not layer.run((list(range(70)), 0, list(range(5)))).any()


@pytest.mark.parametrize("options", [PLAIN, EVERYTHING], ids=["plain", "everything"])
def test_stale_slots_that_are_not_finite_are_ignored(options):
    layer = Layer((9, 3, 64), options)
    clean = layer.run(([1, 2, 3], 0, [0]))
    for table in layer.tables:
        table[399] = np.nan
    layer.run(([399] * 16, 0, [0]))
    np.testing.assert_array_equal(layer.run(([1, 2, 3], 0, [0])), clean)


@pytest.mark.parametrize(
    "chunk,message",
    [
        (([1], 16, [0]), "too short"),
        (([1], 0, [PAGES]), "not there"),
        (([1], 0, [-1]), "not there"),
        (([1], -1, [0]), "start"),
    ],
)
def test_bad_page_tables_are_refused(chunk, message):
    with pytest.raises(ValueError, match=message):
        Layer((2, 1, 16)).run(chunk)


def test_a_window_that_reaches_a_freed_page_is_refused():
    layer = Layer((2, 1, 16), Options(18, frees=True))
    layer.run(([1], 33, [-1, 0, 1]))
    with pytest.raises(ValueError, match="not there"):
        layer.run(([1], 32, [-1, 0, 1]))


def test_a_copy_outside_the_cache_is_refused():
    layer = Layer((2, 1, 16))
    with pytest.raises(ValueError, match="not there"):
        layer.cache.copy_pages(layer.pool, [(0, PAGES)])
