"""A whole step of the CPU back end against the sum of its products and attention, each at its best and alone.

    python -m benchmarks.step_floor

What is left over is norms, storing keys and values, sampling, and the back end's Python.
The model must be stored as floats. The two sides run in turns, and a ratio is the median of the rounds.
"""

import argparse
import random
import statistics
import time
from pathlib import Path

from benchmarks.kernels import BATCHES, REPEATS, Attention, Mlps, MlpShape, Product
from headrace.backends.cpu.backend import DEFAULT_STEP_TOKENS, CpuBackend
from headrace.backends.interface import Chunk, Draw, PageCopy
from headrace.checkpoints.locate import locate
from headrace.config import EngineConfig
from headrace.models.load import load_model
from headrace.sampling import SamplingParams

STEPS = ("decode 1", "decode 64", "shared", "prefill")
MAX_ROWS = max(BATCHES[name].rows for name in STEPS)
GREEDY = SamplingParams(temperature=0)


def prepare_step(backend, shape):
    """Fills the pages that the step reads, and gives its chunks."""
    tokens, start = random.choices(range(100, 30000), k=shape.context), shape.context - shape.tokens
    first, *others = tables = shape.page_tables()
    for at in range(0, start, DEFAULT_STEP_TOKENS):
        backend.step([], [Chunk(tokens[at : min(at + DEFAULT_STEP_TOKENS, start)], at, first, [])])
    copies = [PageCopy(*pair) for table in others for pair in zip(first, table, strict=True) if pair[0] != pair[1]]
    draws = [Draw(GREEDY, 0, tokens, shape.context, start)]
    chunks = [Chunk(tokens[start:], start, table, draws) for table in tables]
    backend.step(copies, chunks)
    return chunks


def step_seconds(backend, chunks):
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        backend.step([], chunks)
        times.append(time.perf_counter() - began)
    return min(times)


def fused(*linears):
    return Product("int8", (sum(each.weight.shape[0] for each in linears), linears[0].weight.shape[1]), MAX_ROWS)


class Floor:
    def __init__(self, model, pool):
        attention, mlp = model.bodies[:2]
        self._pool, self._layers = pool, len(model.attentions)
        self._heads = attention.heads, attention.key_values.heads, attention.head_size
        self._qkv, self._logits = fused(attention.query, *attention.key_values.linears), fused(model.head)
        self._others = [fused(attention.output), Mlps("int8", MlpShape(*mlp.down.weight.shape), MAX_ROWS)]

    def seconds(self, shape):
        """In the last layer, only the rows that are sampled go past their keys and values."""
        whole_layers = (self._layers - 1) * self._after_qkv(shape)
        last_layer = self._after_qkv(shape._replace(tokens=1)) + self._logits.seconds(self._pool, shape.sequences)
        return self._layers * self._qkv.seconds(self._pool, shape.rows) + whole_layers + last_layer

    def _after_qkv(self, shape):
        attention = Attention(self._heads, shape, self._pool).seconds(self._pool)
        return attention + sum(product.seconds(self._pool, shape.rows) for product in self._others)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    path = locate(args.model)
    backend = CpuBackend(EngineConfig(model=args.model), str(path), 1 << 30, lambda done, total: None)
    floor = Floor(load_model(Path(path)), backend.pool)
    for name in STEPS:
        chunks = prepare_step(backend, BATCHES[name])
        pairs = [(step_seconds(backend, chunks), floor.seconds(BATCHES[name])) for _ in range(args.rounds)]
        step, least = (1000 * statistics.median(side) for side in zip(*pairs, strict=True))
        ratios = sorted(step / least for step, least in pairs)
        spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"{name:10} step {step:6.1f} ms, kernels {least:6.1f} ms, ratio {spread}", flush=True)


if __name__ == "__main__":
    main()
