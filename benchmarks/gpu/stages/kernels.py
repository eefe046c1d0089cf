"""Each kernel against plain PyTorch, in the shapes of real models."""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial

import torch

from benchmarks.gpu.kernel_cases import Case, Layer
from benchmarks.gpu.measuring import attempt, relative_error
from benchmarks.gpu.setting import Row, Setting
from benchmarks.gpu.step_shapes import other_body_shapes, step_shapes
from headrace.backends.torch.kernels import fused, plain

TOLERANCE = {"float16": 2e-3, "bfloat16": 1.6e-2}  # relative: two roundings of each type


def run(setting: Setting) -> Iterator[Row]:
    for dtype in setting.dtypes:
        for name, case in _cases(setting, Layer(setting, getattr(torch, dtype))):
            yield attempt(f"{case.kernel}, {name}, {dtype}", partial(_compare, case, TOLERANCE[dtype]))


def _cases(setting: Setting, layer: Layer) -> Iterator[tuple[str, Case]]:
    for case in layer.small_kernels(rows=3):
        yield "3 rows", case
    yield "3 pages", layer.page_copies(layers=2, count=3)
    for name, shape in step_shapes(setting).items():
        yield name, layer.attention(shape)
    for matrix in setting.choose(list(layer.weights), ["down"]):
        for rows in setting.choose((1, 48, 148, 300), (1, 148, 200)):
            yield f"{matrix}, {rows} rows", layer.product(matrix, rows)
    for name, shape in other_body_shapes(setting).items():
        for body, case in layer.other_bodies(shape):
            yield f"{body}, {name}", case


def _compare(case: Case, tolerance: float) -> Row:
    results = []
    for kernels in (fused, plain):
        arguments = list(case.arguments)
        written = []
        if case.writes is not None:
            target = deepcopy(arguments[case.writes])
            arguments[case.writes] = target
            written = [target] if torch.is_tensor(target) else list(target)
        returned = getattr(kernels, case.kernel)(*arguments)
        results.append(written if returned is None else [returned, *written])
    errors = [relative_error(actual, expected) for actual, expected in zip(*results, strict=True)]
    return {"relative_error": max(errors), "passed": all(error < tolerance for error in errors)}
