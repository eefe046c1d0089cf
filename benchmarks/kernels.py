"""Each kernel's speed as a share of the machine's peak: arithmetic or memory, whichever bounds it.

Weights and pages are too many for any cache, as in a real step. Times include rounding the activations.
With AMX, the arithmetic of 8 bits is that of its tiles. HEADRACE_ISA chooses the instruction set. Needs a C++ compiler.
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
MATRICES = {"135M qkv": (960, 576), "7B qkv": (4608, 3584)}  # [outputs, inputs]
DEFAULT_KINDS = ["int8", "q8_0", "q4_0", "attention"]
ARITHMETIC = {"int8": "int8", "q8_0": "int8", "q4_0": "int8", "mxfp4": "int8", "iq4_nl": "int8", "bfloat16": "float32"}
FLOAT4 = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]
HEADS = {"9/3 x 64": (9, 3, 64), "32/32 x 64": (32, 32, 64), "28/4 x 128": (28, 4, 128)}


class MlpShape(NamedTuple):
    width: int
    units: int
    experts: int = 1
    chosen: int = 1


MLPS = {"135M MLP": MlpShape(576, 1536), "7B MLP": MlpShape(3584, 18944), "8 of 32 experts": MlpShape(1024, 512, 32, 8)}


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
    flags.append(f"-DHAS_TILES={int(instruction_set == 'amx')}")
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


def batch_of(rows):
    batch = kernels.Batch()
    batch.add([0] * rows, 0, [], 0)
    return batch


def matrix_copies(kind, shape, count):
    layout = layout_of(kind, shape)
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
    return matrices


class Product:
    """Enough copies of a matrix of this [outputs, inputs] that none stays in a cache."""

    def __init__(self, kind, shape, max_rows):
        self.bytes = layout_of(kind, shape).bytes()
        matrices = matrix_copies(kind, shape, math.ceil(WORKING_SET / self.bytes))
        source = kernels.RowSource(random_buffer(max_rows, shape[1]))
        sink = kernels.RowSink(kernels.Buffer(max_rows, shape[0]))
        self._ops = [
            kernels.Linear(source, kernels.Projections([kernels.Projection(matrix, sink)])) for matrix in matrices
        ]

    def seconds(self, pool, rows):
        return best_seconds(self._ops, pool, batch_of(rows))


class Mlps:
    """Enough layers of gated MLPs that none stays in a cache. Rows choose experts at random, alike in every layer."""

    def __init__(self, kind, shape, max_rows):
        up_shape, down_shape = (shape.units, shape.width), (shape.width, shape.units)
        self._expert_bytes = 2 * layout_of(kind, up_shape).bytes() + layout_of(kind, down_shape).bytes()
        count = math.ceil(WORKING_SET / self._expert_bytes / shape.experts) * shape.experts
        gates, ups, downs = (iter(matrix_copies(kind, each, count)) for each in (up_shape, up_shape, down_shape))

        logits = random_buffer(max_rows, shape.experts)
        self._choices = np.argsort(-logits.array())[:, : shape.chosen]
        routes = kernels.Routes(shape.experts, shape.chosen, max_rows)
        rule = kernels.RoutingRule(True, [0] * shape.experts, True, [1] * shape.experts)
        self._choose = kernels.Program([kernels.ChooseExperts(logits, rule, routes)])

        gate, up, out = (kernels.Buffer(routes.max_slots, width) for width in (shape.units, shape.units, shape.width))
        source = kernels.RowSource(random_buffer(max_rows, shape.width))
        units = kernels.RowSource(up, gate, kernels.Activation(kernels.ActivationKind.silu))

        def linear(source, is_sorted, *targets):
            groups = [
                kernels.Projections(
                    [kernels.Projection(next(matrices), kernels.RowSink(to)) for matrices, to in targets]
                )
                for _ in range(shape.experts)
            ]
            if shape.experts == 1:
                return kernels.Linear(source, *groups)
            return kernels.GatheredLinear(routes, source, is_sorted, groups)

        self._ops = [
            kernels.FusedMlp(linear(source, False, (gates, gate), (ups, up)), linear(units, True, (downs, out)))
            for _ in range(count // shape.experts)
        ]

    def bytes(self, rows):
        return len(np.unique(self._choices[:rows])) * self._expert_bytes

    def seconds(self, pool, rows):
        batch = batch_of(rows)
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


def arithmetic_peak(kind, peak):
    return max(peak["int8"], peak["tiles"]) if ARITHMETIC[kind] == "int8" else peak["float32"]


def time_products(kind, row_counts, pool, peak):
    for name, shape in MATRICES.items():
        product, rate = Product(kind, shape, max(row_counts)), arithmetic_peak(kind, peak)
        for rows in row_counts:
            seconds = product.seconds(pool, rows)
            report(f"{kind} {name}, {rows} rows", seconds, rows * math.prod(shape), rate, product.bytes, peak)


def time_mlps(kind, row_counts, pool, peak):
    for name, shape in MLPS.items():
        mlps, rate = Mlps(kind, shape, max(row_counts)), arithmetic_peak(kind, peak)
        for rows in row_counts:
            work = rows * shape.chosen * 3 * shape.width * shape.units
            report(f"{kind} {name}, {rows} rows", mlps.seconds(pool, rows), work, rate, mlps.bytes(rows), peak)


def time_attention(name, pool, peak):
    rate = max(peak["int16"], peak["tiles"] / 4)  # on tiles, a product of 16 bits is four of 8
    for batch_name, shape in BATCHES.items():
        attention = Attention(HEADS[name], shape, pool)
        seconds = attention.seconds(pool)
        report(f"attention {name}, {batch_name}", seconds, attention.multiply_adds, rate, attention.bytes, peak)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "kinds", nargs="*", help=f"of {', '.join(ARITHMETIC)} and attention; default: {' '.join(DEFAULT_KINDS)}"
    )
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 12, 64, 240])
    parser.add_argument("--threads", type=int, default=usable_cores())
    args = parser.parse_args()

    instruction_set = kernels.select()
    peak, pool = measure_peak(instruction_set, args.threads), kernels.ThreadPool(args.threads)
    print(
        instruction_set, "peak, in billions a second:", {name: round(rate / 1e9) for name, rate in peak.items() if rate}
    )
    for kind in args.kinds or DEFAULT_KINDS:
        if kind == "attention":
            for name in HEADS:
                time_attention(name, pool, peak)
        else:
            time_products(kind, args.rows, pool, peak)
            time_mlps(kind, args.rows, pool, peak)


if __name__ == "__main__":
    main()
