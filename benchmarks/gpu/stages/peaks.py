"""Each kernel's share of the card's peaks, beside PyTorch's own kernels, and then with other block sizes."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from benchmarks.gpu.kernel_cases import Case, Layer
from benchmarks.gpu.measuring import Peaks, attempt, kernel_seconds
from benchmarks.gpu.setting import Row, Setting
from benchmarks.gpu.step_shapes import StepShape, other_body_shapes, step_shapes
from headrace.backends.torch.kernels import attention, fused, product
from headrace.backends.torch.kernels.product import FEW_ROWS, MANY_ROWS

Launch = Callable[[], object]

GROUP_SIZE = 128
PRODUCT_SWEEP = [
    (1, FEW_ROWS._replace(programs=256)),
    (1, FEW_ROWS._replace(programs=2048)),
    (1, FEW_ROWS._replace(stages=5)),
    (1, FEW_ROWS._replace(outputs=32, warps=2)),
    (1, FEW_ROWS._replace(outputs=128)),
    (160, MANY_ROWS._replace(programs=512)),
    (160, MANY_ROWS._replace(stages=3)),
    (160, MANY_ROWS._replace(outputs=64, warps=4)),
    (256, MANY_ROWS),  # in place of cuBLAS
]
ATTENTION_SWEEP = [attention.Launch(stages=2), attention.Launch(stages=5), attention.Launch(warps=8)]


def run(setting: Setting) -> Iterator[Row]:
    peaks = Peaks.measure(setting)
    yield peaks.row()
    layer = Layer(setting, torch.float16)

    def timed(name: str, case: Case, prepare: Callable[[], Launch], required: bool = True) -> Row:
        def measure() -> Row:
            return peaks.shares(kernel_seconds(setting, prepare()), case.least_bytes, case.operations)

        return attempt(name, measure, required)

    def ours(name: str, case: Case) -> Row:
        return timed(f"{case.kernel}, {name}", case, _calling(getattr(fused, case.kernel), *case.arguments))

    def other(name: str, case: Case, prepare: Callable[[], Launch]) -> Row:
        """On a GPU, one may well not fit the card, or be missing from this PyTorch."""
        return timed(name, case, prepare, required=setting.rehearsal)

    matrices = setting.choose(["gate_up", "down"], ["down"])
    for matrix in matrices:
        for rows in setting.choose((1, 16, 64, 160, 256, 512, 2048), (1,)):
            name = f"{matrix}, {rows} rows"
            case = layer.product(matrix, rows)
            yield ours(name, case)
            yield other(f"PyTorch's int4 product, {name}", case, partial(_pytorch_int4_product, case))
    for name, shape in step_shapes(setting).items():
        case = layer.attention(shape)
        yield ours(name, case)
        yield other(f"PyTorch's attention, {name}", case, partial(_pytorch_attention, case, shape))
    for rows in setting.choose((1, 2048), (1,)):
        for case in layer.small_kernels(rows):
            yield ours(f"{rows} rows", case)
    yield ours("8 pages", layer.page_copies(setting.qwen2_7b["num_hidden_layers"], count=8))
    for name, shape in other_body_shapes(setting).items():
        for body, case in layer.other_bodies(shape):
            yield ours(f"{body}, {name}", case)

    for rows, blocks in setting.choose(PRODUCT_SWEEP, [(1, MANY_ROWS)]):
        for matrix in matrices:
            case = layer.product(matrix, rows)
            prepare = _calling(product.product_on_chip, *case.arguments, blocks)
            yield other(f"packed_product, {matrix}, {rows} rows, {blocks}", case, prepare)
    for matrix in matrices:
        case = layer.product(matrix, 160)
        prepare = _calling(product.product_by_cublas, *case.arguments)
        yield other(f"packed_product, {matrix}, 160 rows, by cuBLAS", case, prepare)
    for launch in setting.choose(ATTENTION_SWEEP, ATTENTION_SWEEP[:1]):
        for name, shape in step_shapes(setting).items():
            case = layer.attention(shape)
            yield other(f"attend, {name}, {launch}", case, _calling(attention.attend, *case.arguments, launch))


def _calling(function: Callable[..., object], *arguments: object) -> Callable[[], Launch]:
    return lambda: partial(function, *arguments)


def _pytorch_int4_product(case: Case) -> Launch:
    """On as many codes and groups. It takes only bfloat16, and has other names on the CPU."""
    x, weight = case.arguments
    x = x.bfloat16()
    outputs = len(weight.codes)
    factors = torch.rand((x.shape[1] // GROUP_SIZE, outputs, 2), dtype=torch.bfloat16, device=x.device)
    if x.is_cuda:
        codes = torch.ops.aten._convert_weight_to_int4pack(weight.codes, 8)
        return partial(torch.ops.aten._weight_int4pack_mm, x, codes, GROUP_SIZE, factors)
    return partial(torch.ops.aten._weight_int4pack_mm_for_cpu, x, weight.codes, GROUP_SIZE, factors)


def _pytorch_attention(case: Case, shape: StepShape) -> Launch:
    """It has no pages, so each sequence gets keys and values of its own, in one piece."""
    queries, cache, *_ = case.arguments
    _, heads, head_size = queries.shape
    length = shape.shared + shape.own + shape.new
    queries = queries.view(shape.sequences, shape.new, heads, head_size).transpose(1, 2)
    keys, values = cache.new_empty((2, shape.sequences, cache.shape[2], length, head_size)).normal_()
    mask = causal_lower_right(shape.new, length) if shape.new > 1 else None
    return partial(functional.scaled_dot_product_attention, queries, keys, values, mask, enable_gqa=True)
