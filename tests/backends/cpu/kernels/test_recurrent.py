"""The delta rule and convolutions against NumPy in float64, and their state slots."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest

from headrace.backends.cpu import kernels

pytestmark = pytest.mark.usefixtures("instruction_set")

TOKENS = 100
ROWS = 128
SLOTS = 6
MAX_DRAFT = 7


class Chunk(NamedTuple):
    tokens: list[int]
    start: int
    source: int | None
    target: int
    drafted: int = 0


class Layer:
    """Fed from tables that are indexed by token."""

    def __init__(self, widths, output_width, threads):
        self.rng = np.random.default_rng(0)
        self.tables = [self.rng.standard_normal((TOKENS, width)) for width in widths]
        self.inputs = [kernels.Buffer(ROWS, width) for width in widths]
        self.output = kernels.Buffer(ROWS, output_width)
        self.pool = kernels.ThreadPool(threads)

    def run(self, *chunks):
        batch = kernels.Batch()
        for chunk in chunks:
            batch.add(chunk.tokens, chunk.start, [], 0, drafted=chunk.drafted, states=(chunk.source, chunk.target))
        tokens = [token for chunk in chunks for token in chunk.tokens]
        for buffer, table in zip(self.inputs, self.tables, strict=True):
            buffer.array()[: len(tokens)] = table[tokens]
        self.program.run(self.pool, batch)
        return self.output.array()[: len(tokens)].copy()

    def whole(self, tokens):
        return self.run(Chunk(tokens, 0, None, SLOTS - 1))


class GatedConvolution(Layer):
    def __init__(self, channels, taps, threads=2):
        super().__init__([channels] * 3, channels, threads)
        self.taps = self.rng.standard_normal((taps, channels))
        convolution = kernels.Convolution(self.taps.ravel().tolist(), False, *self.inputs, self.output)
        self.program = kernels.Program([kernels.Convolve(convolution, SLOTS, MAX_DRAFT)])

    def reference(self, tokens):
        values, input_gate, output_gate = (table[tokens] for table in self.tables)
        return output_gate * convolve(values * input_gate, self.taps)


class DeltaNet(Layer):
    def __init__(self, key_head_of, key_size, value_size, threads=2):
        self.key_head_of, self.key_size, self.value_size = list(key_head_of), key_size, value_size
        heads = len(key_head_of)
        channels = 2 * (max(key_head_of) + 1) * key_size + heads * value_size
        super().__init__([channels, heads, heads], heads * value_size, threads)
        self.taps = self.rng.standard_normal((4, channels))
        self.rates = np.geomspace(1e-3, 0.3, heads)  # slow enough that a lost state would show
        self.norm = self.rng.uniform(0.5, 1.5, value_size)

        qkv, decay, strength = self.inputs
        convolved = kernels.Buffer(ROWS, channels)
        convolution = kernels.Convolution(self.taps.ravel().tolist(), True, qkv, None, None, convolved)
        shape = kernels.DeltaHeads(key_head_of, self.rates.tolist(), key_size, value_size, self.norm.tolist(), 1e-5)
        rule = kernels.DeltaRule(shape, convolved, decay, strength, self.output, SLOTS, MAX_DRAFT)
        self.program = kernels.Program([kernels.Convolve(convolution, SLOTS, MAX_DRAFT), rule])

    def reference(self, tokens):
        qkv, decay, strength = (table[tokens] for table in self.tables)
        qkv = convolve(qkv, self.taps)
        qkv *= sigmoid(qkv)
        key_width = (max(self.key_head_of) + 1) * self.key_size
        queries, keys, values = np.split(qkv, [key_width, 2 * key_width], axis=1)
        queries, keys = (x.reshape(len(tokens), -1, self.key_size)[:, self.key_head_of] for x in (queries, keys))
        queries, keys = (x / np.sqrt((x**2).sum(-1, keepdims=True) + 1e-6) for x in (queries, keys))
        values = values.reshape(len(tokens), -1, self.value_size)

        state = np.zeros((len(self.key_head_of), self.key_size, self.value_size))
        results = np.empty_like(values)
        for t in range(len(tokens)):
            state *= np.exp(-self.rates * np.logaddexp(0, decay[t]))[:, None, None]
            delta = sigmoid(strength[t])[:, None] * (values[t] - np.einsum("hk,hkv->hv", keys[t], state))
            state += keys[t][:, :, None] * delta[:, None]
            results[t] = np.einsum("hk,hkv->hv", queries[t], state) / np.sqrt(self.key_size)
        results *= self.norm / np.sqrt((results**2).mean(-1, keepdims=True) + 1e-5)
        return results.reshape(len(tokens), -1)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def convolve(inputs, taps):
    padded = np.pad(inputs, [(len(taps) - 1, 0), (0, 0)])
    return sum(weights * padded[tap : tap + len(inputs)] for tap, weights in enumerate(taps))


LAYERS = {
    "convolution": partial(GatedConvolution, 600, 3),
    "narrow convolution": partial(GatedConvolution, 7, 5),
    "one tap": partial(GatedConvolution, 64, 1),
    "delta net": partial(DeltaNet, (0, 1), 128, 128),
    "grouped delta net": partial(DeltaNet, (0, 1, 0, 1), 10, 36),
}
every_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


@every_layer
def test_a_layer_matches_numpy(make):
    layer, tokens = make(), list(range(90))
    np.testing.assert_allclose(layer.whole(tokens), layer.reference(tokens), atol=1e-4)


def test_extreme_decays_and_strengths_match_numpy():
    layer, tokens = DeltaNet((0, 0), 16, 16), list(range(40))
    layer.tables[1] *= 200
    layer.tables[2] *= 50
    np.testing.assert_allclose(layer.whole(tokens), layer.reference(tokens), atol=1e-4)


@pytest.mark.parametrize("threads", [1, 2, 7])
@every_layer
def test_chunks_and_neighbours_change_no_bit(make, threads):
    tokens = list(range(60))
    expected = make(threads=1).whole(tokens)
    layer = make(threads=threads)
    source = None
    for step, (start, end) in enumerate(pairwise([0, 1, 2, 4, 21, 22, 23, 60])):
        target = step // 2 % 2  # in place, and to another slot, in turn
        chunk = Chunk(tokens[start:end], start, source, target)
        together = layer.run(Chunk([90, 91], 0, None, 3), chunk, Chunk([92], 0, None, 4))
        np.testing.assert_array_equal(together[2:-1], expected[start:end])
        source = target


def test_one_stream_with_fewer_heads_than_threads_has_a_task_for_each_thread():
    layer = DeltaNet(range(16), 128, 128, threads=64)
    layer.pool.set_tracing(True)
    layer.whole([1])
    convolution, rule = ([job.tasks for job in jobs] for jobs in layer.program.jobs())
    assert (convolution, rule) == ([96], [16, 64, 16])


@every_layer
def test_a_snapshot_serves_many_and_stays_as_it_is(make):
    layer, prefix = make(), list(range(20))
    tails = [[50, 51, 52, 53, 54], [60], [70, 71]]
    expected = np.concatenate([layer.whole(prefix + tail)[20:] for tail in tails])
    layer.run(Chunk(prefix, 0, None, 0))
    for _ in range(2):
        forks = [Chunk(tail, 20, 0, 1 + i) for i, tail in enumerate(tails)]
        np.testing.assert_array_equal(layer.run(*forks), expected)


@pytest.mark.parametrize("threads", [2, 7])
@pytest.mark.parametrize("in_place", [True, False])
@every_layer
def test_drafts_change_no_bit_however_many_are_accepted(make, in_place, threads):
    layer, tokens = make(threads=threads), list(range(60))
    expected = layer.whole(tokens)
    start, source = 0, None
    for sure, drafted, accepted in [
        (1, 7, 0),
        (1, 7, 7),
        (1, 7, 3),
        (9, 2, 1),
        (1, 0, 0),
        (1, 1, 1),
        (1, 5, 2),
        (6, 0, 0),
    ]:
        end = start + sure + accepted
        target = 0 if in_place or source != 0 else 1
        chunk = Chunk(tokens[start:end] + [99] * (drafted - accepted), start, source, target, drafted)
        np.testing.assert_array_equal(layer.run(chunk)[: end - start], expected[start:end])
        start, source = end, target


@every_layer
def test_what_a_slot_held_before_is_forgotten(make):
    layer = make()
    clean = layer.whole([1, 2, 3])
    for table in layer.tables:
        table[99] = np.nan
    layer.whole([99] * 9)
    first = layer.run(Chunk([1, 2, 99], 0, None, SLOTS - 1, drafted=1))[:2]
    last = layer.run(Chunk([3], 2, SLOTS - 1, SLOTS - 1))
    np.testing.assert_array_equal(np.concatenate([first, last]), clean)


@pytest.mark.parametrize(
    "bad,message",
    [
        (Chunk([1], 0, None, SLOTS), "not there"),
        (Chunk([1], 5, -1, 2), "not there"),
        (Chunk([1], 0, None, 0), "two chunks write"),
        (Chunk([1], 3, 0, 2), "another writes"),
        (Chunk([1], 0, 3, 2), "never written"),
        (Chunk([1], 4, None, 2), "does not start"),
        (Chunk([1], 1, 1, 2), "does not start"),
        (Chunk([1], 5, 1, 2), "does not start"),
        (Chunk([1], 0, None, 2, drafted=1), "no sure token"),
        (Chunk([1] * 9, 0, None, 2, drafted=8), "more drafted tokens"),
    ],
)
def test_a_bad_move_is_refused_and_costs_the_others_nothing(bad, message):
    layer = DeltaNet((0,), 8, 8)
    expected = layer.whole([1, 2, 3, 4])[3:]
    layer.run(Chunk([1, 2, 3], 0, None, 0), Chunk([5, 6, 7, 8], 0, None, 1, drafted=2))
    good = Chunk([4], 3, 0, 0)
    with pytest.raises(ValueError, match=message):
        layer.run(good, bad)
    np.testing.assert_array_equal(layer.run(good), expected)
