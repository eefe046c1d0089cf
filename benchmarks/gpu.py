"""The share of a GPU's bandwidth and arithmetic peak that steps reach, on random weights of Qwen2-7B's shapes.

Nothing is downloaded. The peaks are measured too, by a plain copy and a large dense product, unless they are given.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from headrace.backends.interface import NO_TOKEN, Chunk, Draw
from headrace.backends.torch.backend import TorchBackend
from headrace.backends.torch.batch import PAGE_SIZE
from headrace.backends.torch.device import claim_device
from headrace.backends.torch.sharding import Rank
from headrace.checkpoints.weights import Factor, FactorForm, QuantizedForm, QuantizedRows
from headrace.config import EngineConfig
from headrace.errors import ConfigError
from headrace.models.llama import build_llama
from headrace.models.ops import Model
from headrace.sampling import SamplingParams

QWEN2_7B = {
    "model_type": "qwen2",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "rope_theta": 1e6,
}
GPTQ_INT4 = QuantizedForm(bits=4, zero=8, group_size=128, scale=FactorForm("float16"))
FORMS = {"int4": GPTQ_INT4, "float16": "float16"}


@dataclass(frozen=True)
class Step:
    sequences: int
    shared: int  # cached tokens that they have in common, in whole pages
    own: int  # cached tokens of each
    new: int


STEPS = {
    "1 stream": Step(1, 0, 512, 1),
    "1 long stream": Step(1, 0, 8192, 1),
    "64 streams": Step(64, 0, 512, 1),
    "50 streams, one prefix": Step(50, 736, 41, 1),
    "50 prompts, one prefix": Step(50, 736, 14, 27),
    "1 prompt": Step(1, 0, 0, 2048),
}


@dataclass(frozen=True)
class RandomMatrix:
    """Keeps the scale of its input, so that activations stay finite."""

    shape: tuple[int, int]
    form: str | QuantizedForm

    def group_index(self) -> None:
        return None

    def read(self, start: int, stop: int) -> np.ndarray | QuantizedRows:
        rows, inputs = stop - start, self.shape[1]
        codes = np.random.default_rng(start).integers(1, 16, (rows, inputs), np.uint8)
        scale = 1 / math.sqrt(20 * inputs)
        if not isinstance(self.form, QuantizedForm):
            return ((np.arange(16) - 8) * scale).astype(self.form)[codes]
        return QuantizedRows(
            codes, Factor(np.full((rows, math.ceil(inputs / self.form.group_size)), scale, np.float16))
        )


@dataclass
class RandomCheckpoint:
    config: dict
    form: str | QuantizedForm  # of the projections
    config_path: Path = Path("config.json")

    def matrix(self, layer: str, outputs: int, inputs: int) -> RandomMatrix:
        return RandomMatrix((outputs, inputs), self.form if layer.endswith("_proj") else "float16")

    def has_vector(self, name: str) -> bool:
        return False

    def vector(self, name: str, size: int) -> np.ndarray:
        return np.ones(size, np.float32)


def median_seconds(call: Callable[[], object], repeats: int) -> float:
    """`call` must wait for the device. The first one is left out, as it may compile kernels."""
    seconds = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:])


def measure_peaks(device: torch.device) -> tuple[float, float]:
    """Bytes and float16 operations a second."""
    source, target = torch.randn((2, 1 << 29), dtype=torch.float16, device=device)
    square = source[: 8192**2].view(8192, 8192)

    def rate(work: int, call: Callable[[], object], calls: int = 10) -> float:
        return calls * work / median_seconds(lambda: ([call() for _ in range(calls)], torch.cuda.synchronize()), 5)

    return rate(2 * source.nbytes, lambda: target.copy_(source)), rate(2 * 8192**3, lambda: square @ square.T)


def prepare(backend: TorchBackend, step: Step, vocabulary: int) -> list[Chunk]:
    """Compute what `step` finds in the cache, and return its chunks."""
    random, params = np.random.default_rng(0), SamplingParams(temperature=0)
    cached, length = step.shared + step.own, step.shared + step.own + step.new
    prefix, prefix_pages = random.integers(vocabulary, size=step.shared).tolist(), step.shared // PAGE_SIZE
    own_pages, most = math.ceil(length / PAGE_SIZE) - prefix_pages, backend.info.max_step_tokens
    chunks = []
    for index in range(step.sequences):
        tokens = prefix + random.integers(vocabulary, size=step.own + step.new).tolist()
        first_page = prefix_pages + index * own_pages
        pages = [*range(prefix_pages), *range(first_page, first_page + own_pages)]
        for start in range(step.shared if index else 0, cached, most):
            backend.step([], [Chunk(tokens[start : min(start + most, cached)], start, pages, [])])
        chunks.append(Chunk(tokens[cached:], cached, pages, [Draw(params, 0, tokens, length, length)]))
    return chunks


def least_work(backend: TorchBackend, model: Model, step: Step) -> tuple[float, float]:
    """The bytes that a step must read, each once, and the operations that it must do."""
    transformer, rows = backend.transformer, step.sequences * step.new
    embedding = math.prod(model.embedding.shape) * transformer.weights.dtype.itemsize  # only looked up in
    positions = step.shared + step.sequences * (step.own + step.new)
    read = transformer.weights.bytes - embedding + positions * transformer.page_bytes / PAGE_SIZE

    projections = sum(math.prod(linear.weight.shape) for block in model.blocks for linear in block.linears)
    seen = step.shared + step.own + (step.new + 1) / 2
    attention = sum(2 * block.heads * block.head_size * seen for block in model.attentions)
    return read, 2 * (rows * (projections + attention) + step.sequences * math.prod(model.head.weight.shape))


def report(
    model: Model, steps: dict[str, Step], device: torch.device, peaks: tuple[float, float], repeats: int
) -> None:
    config = EngineConfig(model="the random model", max_model_len=10000, kv_cache_memory_bytes=2 << 30)
    backend = TorchBackend(config, model, 1 << 30, lambda done, total: None, device, Rank())
    print(f"\n{backend.info.description}\n{'step':24}{'ms':>9}{'tokens/s':>10}{'bandwidth':>11}{'arithmetic':>12}")
    for name, step in steps.items():
        chunks = prepare(backend, step, model.embedding.shape[0])
        if any(drawn.token == NO_TOKEN for drawn in backend.step([], chunks)):
            raise SystemExit(f"{name}: the logits are not finite")
        seconds = median_seconds(partial(backend.step, [], chunks), repeats)
        read, operations = least_work(backend, model, step)
        print(
            f"{name:24}{1000 * seconds:9.2f}{step.sequences * step.new / seconds:10.0f}"
            f"{read / seconds / peaks[0]:11.1%}{operations / seconds / peaks[1]:12.1%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--peaks", nargs=2, type=float, metavar=("GB/S", "TFLOP/S"), help="from the card's data sheet")
    parser.add_argument("--repeats", type=int, default=20)
    args = parser.parse_args()
    try:
        device = claim_device(EngineConfig(model="", device="cuda"), Rank())
        peaks = (args.peaks[0] * 1e9, args.peaks[1] * 1e12) if args.peaks else measure_peaks(device)
        source = "given" if args.peaks else "measured"
        print(f"{torch.cuda.get_device_name()}: {peaks[0] / 1e9:.0f} GB/s, {peaks[1] / 1e12:.0f} TFLOP/s ({source})")
        for name in args.weights:
            report(build_llama(RandomCheckpoint(QWEN2_7B, FORMS[name])), STEPS, device, peaks, args.repeats)
    except ConfigError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
