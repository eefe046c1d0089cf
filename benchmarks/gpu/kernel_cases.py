"""Arguments for each kernel, in the shapes of one model's layer, with the least work that each call must do."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.gpu.setting import GPTQ_INT4, Setting
from benchmarks.gpu.step_shapes import StepShape, dummy_model
from headrace.backends.torch.batch import PAGE_SIZE, Batch, Tiling, plan_step
from headrace.backends.torch.device import multiprocessors
from headrace.backends.torch.kernels import Norm
from headrace.backends.torch.weights import PackedWeight, Weights
from headrace.models.blocks import Linear


class Case(NamedTuple):
    kernel: str  # a method of `Kernels`
    arguments: tuple[Any, ...]
    least_bytes: float
    operations: float = 0
    writes: int | None = None  # the argument that it changes


class Layer:
    """Of Qwen2-7B in 4 bits."""

    def __init__(self, setting: Setting, dtype: torch.dtype) -> None:
        torch.manual_seed(0)
        self._dtype = dtype
        self._device = torch.device(setting.device)
        attention, mlp = dummy_model(setting.qwen2_7b | GPTQ_INT4 | {"num_hidden_layers": 1}).bodies
        self._attention = attention
        self._width, self._inner = mlp.down.weight.shape
        self.weights = {
            "qkv": self._weight(attention.query, *attention.key_values.linears),
            "gate_up": self._weight(mlp.gate, mlp.up),
            "down": self._weight(mlp.down),
        }

    def product(self, matrix: str, rows: int) -> Case:
        weight = self.weights[matrix]
        outputs, row_bytes = weight.codes.shape
        inputs = 2 * row_bytes
        x = self._random(rows, inputs)
        least_bytes = weight.bytes + rows * (inputs + outputs) * x.element_size()
        return Case("packed_product", (x, weight), least_bytes, 2 * rows * inputs * outputs)

    def attention(self, shape: StepShape) -> Case:
        attention = self._attention
        batch, cache = self._batch(shape)
        queries = self._random(shape.rows, attention.heads, attention.head_size)
        position_bytes = 2 * attention.key_values.heads * attention.head_size * cache.element_size()
        least_bytes = 2 * queries.nbytes + shape.positions * position_bytes
        return Case("attend", (queries, cache, batch, None), least_bytes, 4 * queries.numel() * shape.mean_seen)

    def small_kernels(self, rows: int) -> Iterator[Case]:
        attention = self._attention
        delta = self._random(rows, self._width)
        residual = torch.randn_like(delta, dtype=torch.float32)
        norm = Norm(self._random(self._width).float(), 1e-6)
        yield Case("add_norm", (residual, delta, norm), 2 * (residual.nbytes + delta.nbytes), writes=0)

        gate_up = self._random(rows, 2 * self._inner)
        yield Case("gated_silu", (gate_up,), 1.5 * gate_up.nbytes)

        batch, cache = self._batch(StepShape(1, 0, 5, rows))
        qkv = self._random(rows, (attention.heads + 2 * attention.key_values.heads) * attention.head_size)
        turns = self._random(rows, attention.head_size).float()
        yield Case("rotate_and_store", (qkv, turns, None, None, cache, batch), 2 * qkv.nbytes + turns.nbytes, writes=4)

    def page_copies(self, layers: int, count: int) -> Case:
        """Each copy reads what the one before it wrote."""
        cache = self._random(
            layers, 2, count + 1, self._attention.key_values.heads, PAGE_SIZE, self._attention.head_size
        )
        copies = torch.tensor([(page, page + 1) for page in range(count)], dtype=torch.int32, device=self._device)
        return Case("copy_pages", (cache, copies), cache.nbytes, writes=0)

    def _batch(self, shape: StepShape) -> tuple[Batch, Tensor]:
        """With a layer's cache."""
        attention = self._attention
        chunks = shape.chunks(vocabulary=1)
        plan = plan_step(chunks, Tiling.of(attention.heads, attention.key_values.heads, multiprocessors(self._device)))
        cache = self._random(2, chunks[-1].pages[-1] + 1, attention.key_values.heads, PAGE_SIZE, attention.head_size)
        return plan.batch(torch.from_numpy(plan.indices).to(self._device)), cache

    def _weight(self, *linears: Linear) -> PackedWeight:
        (weight,) = Weights(self._dtype, self._device).allocate(*linears)
        weight.randomize()
        weight.scale *= torch.empty_like(weight.scale).uniform_(0.5, 1.5)  # or reading the wrong one would not show
        if weight.bias is not None:
            weight.bias.normal_()
        return weight

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self._dtype, device=self._device)
