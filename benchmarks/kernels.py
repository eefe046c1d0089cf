"""Each kernel's speed as a share of the machine's peak: arithmetic or memory, whichever bounds it.

Weights and pages are too many for any cache, as in a real step. Times include rounding the activations.
HEADRACE_ISA chooses the instruction set. Needs a C++ compiler.
"""

import argparse
import json
import math
import platform
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from headrace.backends.cpu import kernels
from headrace.backends.cpu.resources import usable_cores

ROOT = Path(__file__).parents[1]
WORKING_SET = 200 << 20
REPEATS = 5  # of which the best counts
MATRICES = {"135M up": (3072, 576), "135M down": (576, 1536), "1.7B up": (8192, 2048), "1.7B down": (2048, 8192)}
MIXTURES = {"8 of 32 experts": (32, 8, (1024, 1024))}  # how many, how many are chosen, and one's gate and up together
ARITHMETIC = {"int8": "int8", "q8_0": "int8", "q4_0": "int8", "mxfp4": "int8", "iq4_nl": "int8", "bfloat16": "float32"}
FLOAT4 = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]
HEADS = {"9/3 x 64": (9, 3, 64), "32/32 x 64": (32, 32, 64), "28/4 x 128": (28, 4, 128)}


class BatchShape(NamedTuple):
    sequences: int
    tokens: int  # of each, in this step
    context: int
    shared: int = 0  # how much of the context they have in common

    @property
    def rows(self):
        return self.sequences * self.tokens

    @property
    def pages(self):
        return self.page_tables()[-1][-1] + 1

    def page_tables(self):
        common, own = self.shared // kernels.PAGE_SIZE, math.ceil((self.context - self.shared) / kernels.PAGE_SIZE)
        firsts = range(common, common + self.sequences * own, own)
        return [[*range(common), *range(first, first + own)] for first in firsts]


BATCHES = {
    "decode 1": BatchShape(1, 1, 354),
    "decode 64": BatchShape(64, 1, 354),
    "decode 8k": BatchShape(1, 1, 8000),
    "shared": BatchShape(16, 6, 777, shared=736),
    "prefill": BatchShape(1, 96, 777),
    "prefill 8k": BatchShape(1, 48, 8000),
}


def measure_peak(instruction_set, threads):
    native = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
    sources = [ROOT / "benchmarks/peak.cpp", ROOT / "csrc/runtime/memory.cpp"]
    flags = ["-std=c++20", "-O2", native, "-pthread", f'-DHEADRACE_SIMD_HEADER="simd/{instruction_set}.h"']
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["c++", *flags, "-I", ROOT / "csrc", *sources, "-o", f"{folder}/peak"], check=True)
        return json.loads(subprocess.check_output([f"{folder}/peak", str(threads)]))


def best_seconds(ops, pool, batch):
    """For one of the operations."""
    program, times = kernels.Program(ops), []
    for _ in range(REPEATS):
        began = time.perf_counter()
        program.run(pool, batch)
        times.append(time.perf_counter() - began)
    return min(times) / len(ops)


def report(name, seconds, multiply_adds, rate, read, peak):
    arithmetic, memory = multiply_adds / rate / seconds, read / peak["bytes"] / seconds
    bound = "arithmetic" if arithmetic > memory else "memory"
    speeds = f"{multiply_adds / seconds / 1e9:6.0f} GMAC/s {read / seconds / 1e9:5.1f} GB/s"
    print(f"{name:36}{seconds * 1e6:9.1f} us {speeds} {max(arithmetic, memory):5.0%} of {bound}", flush=True)


def random_buffer(rows, width):
    buffer = kernels.Buffer(rows, width)
    buffer.array()[:] = np.random.default_rng(0).standard_normal((rows, width))
    return buffer


def layout_of(kind, shape):
    if kind in ("int8", "bfloat16"):
        return kernels.MatrixLayout(*shape, kernels.Storage["rotated8" if kind == "int8" else kind])
    if kind == "mxfp4":
        return kernels.MatrixLayout(*shape, FLOAT4, 32, kernels.FactorLayout(False, shape[1], kernels.Multiplier.e8m0))
    scale = kernels.FactorLayout(True, 1, kernels.Multiplier.none)
    if kind == "iq4_nl":
        return kernels.MatrixLayout(*shape, range(-120, 121, 16), 32, scale)
    bits = int(kind[1])
    return kernels.MatrixLayout(*shape, bits, 1 << bits - 1, 32, scale, None)


def matrix_copies(kind, shape):
    layout = layout_of(kind, shape)
    count = WORKING_SET // layout.bytes()
    arena, codes = kernels.Arena(count * layout.bytes()), np.random.default_rng(0).integers(0, 16, shape, np.uint8)
    matrices = [kernels.Matrix(layout, arena) for _ in range(count)]
    floats, scales = codes + np.uint16(0x3F00), np.ones((shape[0], shape[1] // 32), np.float16)
    for matrix in matrices:
        if kind in ("int8", "bfloat16"):
            matrix.write_floats(0, floats)
            continue
        matrix.write_codes(0, codes)
        if kind == "mxfp4":
            matrix.write_factor(False, 0, np.ones((shape[0], 1), np.float32), np.full(scales.shape, 127, np.int8))
        else:
            matrix.write_factor(False, 0, scales, None)
    return matrices, layout.bytes()


class Product:
    """Enough copies of a matrix of this [outputs, inputs] that none stays in a cache."""

    def __init__(self, kind, shape, max_rows):
        matrices, self.bytes = matrix_copies(kind, shape)
        source = kernels.RowSource(random_buffer(max_rows, shape[1]))
        sink = kernels.RowSink(kernels.Buffer(max_rows, shape[0]))
        self._ops = [
            kernels.Linear(source, kernels.Projections([kernels.Projection(matrix, sink)])) for matrix in matrices
        ]

    def seconds(self, pool, rows):
        batch = kernels.Batch()
        batch.add([0] * rows, 0, [], 0)
        return best_seconds(self._ops, pool, batch)


class Mixture:
    """Enough layers of experts that none stays in a cache. Rows choose at random, and alike in every layer."""

    def __init__(self, kind, experts, chosen, shape, max_rows):
        matrices, self._expert_bytes = matrix_copies(kind, shape)
        logits = random_buffer(max_rows, experts)
        self._choices = np.argsort(-logits.array())[:, :chosen]
        routes = kernels.Routes(experts, chosen, max_rows)
        rule = kernels.RoutingRule(True, [0] * experts, True, [1] * experts)
        self._choose = kernels.Program([kernels.ChooseExperts(logits, rule, routes)])
        source = kernels.RowSource(random_buffer(max_rows, shape[1]))
        sink = kernels.RowSink(kernels.Buffer(routes.max_slots, shape[0]))
        groups = [kernels.Projections([kernels.Projection(matrix, sink)]) for matrix in matrices]
        firsts = range(0, len(groups) - experts + 1, experts)
        self._ops = [kernels.GatheredLinear(routes, source, False, groups[first : first + experts]) for first in firsts]

    def bytes(self, rows):
        return len(np.unique(self._choices[:rows])) * self._expert_bytes

    def seconds(self, pool, rows):
        batch = kernels.Batch()
        batch.add([0] * rows, 0, [], 0)
        self._choose.run(pool, batch)
        return best_seconds(self._ops, pool, batch)


class Attention:
    """Enough layers of one batch's pages that none stays in a cache."""

    def __init__(self, head_shape, shape, pool):
        heads, kv_heads, size = head_shape
        self.multiply_adds = shape.rows * (shape.context - (shape.tokens - 1) / 2) * 2 * heads * size
        self.bytes = shape.pages * kernels.KvCache.page_bytes([(kv_heads, size)])
        layers = range(min(max(WORKING_SET // self.bytes, 1), 300))
        cache = kernels.KvCache(shape.pages, [(kv_heads, size)] * len(layers))
        rows = max(shape.pages, shape.rows)
        angles, keys, queries = (random_buffer(rows, width * size) for width in (1, kv_heads, heads))

        fill = kernels.Batch()
        for page in range(shape.pages):
            fill.add([0], 0, [page], 0)
        key_heads = kernels.Heads(keys, size, angles)
        stores = [kernels.StoreKv(cache, layer, key_heads, kernels.Heads(keys, size)) for layer in layers]
        kernels.Program(stores).run(pool, fill)

        self._batch, out = kernels.Batch(), kernels.Buffer(rows, heads * size)
        for table in shape.page_tables():
            self._batch.add([0] * shape.tokens, shape.context - shape.tokens, table, 0)
        query_heads = kernels.Heads(queries, size, angles)
        scoring = kernels.Scoring(size**-0.5)
        self._ops = [kernels.Attend(cache, layer, query_heads, scoring, out, 0) for layer in layers]

    def seconds(self, pool):
        return best_seconds(self._ops, pool, self._batch)


def time_products(kind, row_counts, pool, peak):
    for name, shape in MATRICES.items():
        product, rate = Product(kind, shape, max(row_counts)), peak[ARITHMETIC[kind]]
        for rows in row_counts:
            seconds = product.seconds(pool, rows)
            report(f"{kind} {name}, {rows} rows", seconds, rows * math.prod(shape), rate, product.bytes, peak)


def time_mixtures(kind, row_counts, pool, peak):
    for name, (experts, chosen, shape) in MIXTURES.items():
        mixture = Mixture(kind, experts, chosen, shape, max(row_counts))
        for rows in row_counts:
            seconds = mixture.seconds(pool, rows)
            work = rows * chosen * math.prod(shape)
            report(f"{kind} {name}, {rows} rows", seconds, work, peak[ARITHMETIC[kind]], mixture.bytes(rows), peak)


def time_attention(name, pool, peak):
    for batch_name, shape in BATCHES.items():
        attention = Attention(HEADS[name], shape, pool)
        seconds = attention.seconds(pool)
        report(
            f"attention {name}, {batch_name}", seconds, attention.multiply_adds, peak["int16"], attention.bytes, peak
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"of {', '.join(ARITHMETIC)} and attention; default: all")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 6, 18, 64, 240])
    parser.add_argument("--threads", type=int, default=usable_cores())
    args = parser.parse_args()

    instruction_set = kernels.select()
    peak, pool = measure_peak(instruction_set, args.threads), kernels.ThreadPool(args.threads)
    print(instruction_set, "peak, in billions a second:", {name: round(rate / 1e9) for name, rate in peak.items()})
    for kind in args.kinds or [*ARITHMETIC, "attention"]:
        if kind == "attention":
            for name in HEADS:
                time_attention(name, pool, peak)
        else:
            time_products(kind, args.rows, pool, peak)
            time_mixtures(kind, args.rows, pool, peak)


if __name__ == "__main__":
    main()
