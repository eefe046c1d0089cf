"""The share of the card's peaks that whole steps of Qwen2-7B reach, the host's part and sampling included."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle

from benchmarks.gpu.measuring import Peaks, host_seconds
from benchmarks.gpu.setting import GPTQ_INT4, Row, Setting
from benchmarks.gpu.step_shapes import StepShape, dummy_backend, fill_cache, step_shapes
from benchmarks.gpu.workloads import QWEN_DEFAULTS
from headrace.backends.interface import NO_TOKEN
from headrace.backends.torch.backend import TorchBackend
from headrace.backends.torch.tiles import PAGE_SIZE
from headrace.models.blocks import Model
from headrace.sampling import SamplingParams
from tests.support.backends.dummy_models import dummy_model

VARIANTS = {"int4": (GPTQ_INT4, False), "float16": ({}, True)}  # the settings, and whether adapters are timed too
SAMPLING = SamplingParams(**{name: value for name, value in QWEN_DEFAULTS.items() if name != "do_sample"})


def run(setting: Setting) -> Iterator[Row]:
    peaks = Peaks.measure(setting)
    yield peaks.row()
    for name, (settings, has_adapters) in VARIANTS.items():
        yield from _time_steps(setting, name, dummy_model(setting.qwen2_7b | settings), has_adapters, peaks)


def _time_steps(setting: Setting, weights: str, model: Model, has_adapters: bool, peaks: Peaks) -> Iterator[Row]:
    backend = dummy_backend(setting, model, enable_lora=has_adapters)
    for name, shape in step_shapes(setting).items():
        chunks = shape.chunks(model.vocabulary_size, SAMPLING)
        fill_cache(backend, shape, chunks)
        steps = {f"{weights}, {name}": chunks}
        if has_adapters:  # the places hold zeros, which cost the same as any adapter
            places = cycle(range(backend.info.adapter_places))
            steps[f"{weights} with adapters, {name}"] = [replace(chunk, adapter=next(places)) for chunk in chunks]
        for title, step in steps.items():
            is_finite = all(drawn.token != NO_TOKEN for drawn in backend.step([], step))
            seconds = host_seconds(partial(backend.step, [], step), repeats=setting.choose(5, 1))
            shares = peaks.shares(seconds, _least_bytes(backend, model, shape), _operations(model, shape))
            yield {"name": title, "tokens_per_s": shape.rows / seconds, **shares, "passed": is_finite}


def _least_bytes(backend: TorchBackend, model: Model, shape: StepShape) -> float:
    transformer = backend.transformer
    embedding = math.prod(model.embedding.tokens.shape) * transformer.weights.dtype.itemsize  # only looked up in
    return transformer.weights.bytes - embedding + shape.positions * transformer.sizes.pages / PAGE_SIZE


def _operations(model: Model, shape: StepShape) -> float:
    projections = sum(math.prod(linear.weight.shape) for linear in model.linears)
    attention = sum(2 * block.heads * block.head_size * shape.mean_seen for block in model.attentions)
    draws = shape.sequences * (1 + shape.drafted)
    return 2 * (shape.rows * (projections + attention) + draws * math.prod(model.head.weight.shape))
