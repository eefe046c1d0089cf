"""Arguments for each kernel, in the shapes of real models' layers, with the least work that each call must do."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.gpu.setting import GPTQ_INT4, Setting
from benchmarks.gpu.step_shapes import StepShape
from headrace.backends.torch.backend import MAX_DRAFT
from headrace.backends.torch.batch import Layout, Move, Tiles, plan_step
from headrace.backends.torch.caches import DeltaStates
from headrace.backends.torch.device import multiprocessors
from headrace.backends.torch.kernels import DeltaRule, HeadNorms, Heads, Joint, Norm, Scoring
from headrace.backends.torch.layers.experts import Grouping
from headrace.backends.torch.packing import plan_packing
from headrace.backends.torch.tiles import PAGE_SIZE, Sight, Tiling
from headrace.backends.torch.weights import DenseWeight, PackedWeight, Weights
from headrace.checkpoints.float4 import Float4, float4_form
from headrace.models.blocks import ClampedGate, Linear
from tests.support.backends.dummy_models import dummy_model


class HeadShape(NamedTuple):
    heads: int
    kv_heads: int
    size: int


class Case(NamedTuple):
    kernel: str  # a method of `Kernels`
    arguments: tuple[Any, ...]
    least_bytes: float
    operations: float = 0
    writes: int | None = None  # the argument that it changes: a tensor, or `DeltaStates`


class Layer:
    """Of Qwen2-7B in 4 bits, with the parts that it lacks from other models."""

    def __init__(self, setting: Setting, dtype: torch.dtype) -> None:
        torch.manual_seed(0)
        self._dtype = dtype
        self._device = torch.device(setting.device)
        attention, mlp = dummy_model(setting.qwen2_7b | GPTQ_INT4 | {"num_hidden_layers": 1}).bodies
        self._heads = HeadShape(attention.heads, attention.key_values.heads, attention.head_size)
        self._setting = setting
        self._width, self._inner = mlp.down.weight.shape
        self.weights = {
            "qkv": self._weight(attention.query, *attention.key_values.linears),
            "gate_up": self._weight(mlp.gate, mlp.up),
            "down": self._weight(mlp.down),
        }

    def product(self, matrix: str, rows: int) -> Case:
        return self._product(self.weights[matrix], rows)

    def attention(self, shape: StepShape) -> Case:
        return self._attention(shape, self._heads, Scoring(self._heads.size**-0.5))

    def small_kernels(self, rows: int) -> Iterator[Case]:
        delta = self._random(rows, self._width)
        residual = torch.randn_like(delta, dtype=torch.float32)
        arguments = (residual, delta, Joint(), Norm(self._floats(self._width), 1e-6), self._dtype)
        yield Case("add_norm", arguments, 2 * (residual.nbytes + delta.nbytes), writes=0)

        gate_up = self._random(rows, 2 * self._inner)
        yield Case("activate", (*gate_up.chunk(2, dim=1), "silu"), 1.5 * gate_up.nbytes)

        heads, kv_heads, size = self._heads
        tiles, cache = self._tiles(StepShape(1, 0, 5, rows), self._heads)
        widths = [heads * size, kv_heads * size, kv_heads * size]
        qkv = self._random(rows, sum(widths))
        turns = self._floats(rows, size)
        arguments = (Heads(*qkv.split(widths, dim=1)), HeadNorms(), turns, None, cache, tiles)
        yield Case("rotate_and_store", arguments, 2 * qkv.nbytes + turns.nbytes, writes=4)

    def page_copies(self, layers: int, count: int) -> Case:
        """Each copy reads what the one before it wrote."""
        cache = self._random(layers, 2, count + 1, self._heads.kv_heads, PAGE_SIZE, self._heads.size)
        copies = self._integers([(page, page + 1) for page in range(count)])
        return Case("copy_pages", (cache, copies), cache.nbytes, writes=0)

    def other_bodies(self, shape: StepShape) -> Iterator[tuple[str, Case]]:
        """What Gemma, gpt-oss, Qwen3.5, encoders and 4-bit floats have, and Llama has not."""
        choose = self._setting.choose
        capped = Scoring(1 / 16, window=1024, cap=50.0)
        yield "heads of 256, capped", self._attention(shape, HeadShape(*choose((16, 8), (2, 1)), 256), capped)
        yield "heads of 512", self._attention(shape, HeadShape(*choose((16, 2), (2, 1)), 512), Scoring(1 / 22))
        heads = HeadShape(*choose((64, 8), (2, 1)), 64)
        yield "sinks", self._attention(shape, heads, Scoring(1 / 8, sinks=self._floats(heads.heads)))
        heads = HeadShape(*choose((12, 12), (1, 1)), 64)
        inputs = StepShape(shape.sequences, 0, 0, max(shape.new, 20))
        both_ways = Scoring(1 / 8, causal=False, distance_bias=self._floats(heads.heads, 257))
        yield "an encoder", self._attention(inputs, heads, both_ways)

        x = self._random(shape.rows, self._width)
        layer_norm = Norm(self._floats(self._width), 1e-5, self._floats(self._width))
        yield "LayerNorm", Case("normalize", (x, layer_norm, self._dtype), 2 * x.nbytes)
        yield "a clamped gate", Case("activate", (x, x.flip(1), ClampedGate(1.0, 1.702)), 3 * x.nbytes)
        yield "NVFP4", self._product(self._float4_weight("NVFP4", self._inner, self._width), shape.rows)
        yield from self._experts(shape.rows)
        yield from self._delta_net(shape)

    def _product(self, weight: PackedWeight, rows: int) -> Case:
        outputs, row_bytes = weight.codes.shape
        inputs = 2 * row_bytes
        x = self._random(rows, inputs)
        least_bytes = weight.bytes + rows * (inputs + outputs) * x.element_size()
        return Case("packed_product", (x, weight), least_bytes, 2 * rows * inputs * outputs)

    def _experts(self, rows: int) -> Iterator[tuple[str, Case]]:
        experts, top_k, inputs, outputs = self._setting.choose((32, 4, 2880, 5760), (3, 2, 64, 32))
        chosen = self._floats(rows, experts).topk(top_k).indices
        grouping = Grouping.of(chosen, experts)
        used = len(chosen.unique())
        x = self._random(rows * top_k, inputs)
        floats = DenseWeight((experts * outputs, inputs), None, self._dtype, self._device)
        floats.randomize()
        stacks = {"float experts": floats, "MXFP4 experts": self._float4_weight("MXFP4", experts * outputs, inputs)}
        for name, weight in stacks.items():
            least_bytes = weight.bytes * used / experts + len(x) * (inputs + outputs) * x.element_size()
            yield name, Case("grouped_product", (x, weight, grouping.ends), least_bytes, 2 * x.numel() * outputs)
        yield "experts", Case("mix_rows", (x, grouping.places, self._floats(rows, top_k)), x.nbytes * (1 + 1 / top_k))

    def _delta_net(self, shape: StepShape) -> Iterator[tuple[str, Case]]:
        """Each sequence stays in its slot, and takes up one drafted token."""
        heads, key_heads, size = self._setting.choose((32, 16, 128), (1, 1, 16))
        channels = (2 * key_heads + heads) * size
        slots = shape.sequences
        drafted = min(shape.new - 1, MAX_DRAFT)
        moves = self._integers([Move(slot * shape.new, shape.new, drafted, slot, slot, 1) for slot in range(slots)])
        x = self._random(shape.rows, channels)
        arguments = (x, self._floats(channels, 4), self._floats(slots, 3 + MAX_DRAFT, channels), moves, "silu")
        yield "delta net", Case("convolve", arguments, 3 * x.nbytes, writes=2)

        inputs = self._floats(shape.rows, channels + 2 * heads)
        key_head_of = self._integers([head * key_heads // heads for head in range(heads)])
        rule = DeltaRule(self._floats(heads).abs() / 100, key_head_of, key_heads)
        states = DeltaStates(self._floats(slots, heads, size, size), self._floats(slots, MAX_DRAFT, inputs.shape[1]))
        least_bytes = 2 * states.matrices.nbytes + inputs.nbytes
        yield "delta net", Case("delta_rule", (inputs, rule, states, moves), least_bytes, writes=2)

    def _attention(self, shape: StepShape, heads: HeadShape, scoring: Scoring) -> Case:
        tiles, cache = self._tiles(shape, heads, scoring.window, scoring.causal)
        queries = self._random(shape.rows, heads.heads, heads.size)
        position_bytes = 2 * heads.kv_heads * heads.size * cache.element_size()
        mean_seen = shape.mean_seen if scoring.causal else shape.new
        seen_share = min((scoring.window or mean_seen) / mean_seen, 1)
        least_bytes = 2 * queries.nbytes + seen_share * shape.positions * position_bytes
        operations = 4 * queries.numel() * seen_share * mean_seen
        return Case("attend", (queries, cache, tiles, scoring), least_bytes, operations)

    def _tiles(
        self, shape: StepShape, heads: HeadShape, window: int | None = None, causal: bool = True
    ) -> tuple[Tiles, Tensor]:
        """With a layer's cache."""
        chunks = shape.chunks(vocabulary=1)
        head_bytes = heads.size * self._dtype.itemsize
        tiling = Tiling.of(heads.heads, heads.kv_heads, head_bytes, multiprocessors(self._device))
        sight = Sight(tiling, window, causal=causal)
        plan = plan_step(chunks, Layout((sight,)))
        cache = self._random(2, chunks[-1].pages[-1] + 1, heads.kv_heads, PAGE_SIZE, heads.size)
        return plan.batch(torch.from_numpy(plan.indices).to(self._device)).tiles[sight], cache

    def _weight(self, *linears: Linear) -> PackedWeight:
        (weight,) = Weights(self._dtype, self._device).allocate([linears], self._dtype)
        weight.randomize()
        weight.scale *= torch.empty_like(weight.scale).uniform_(0.5, 1.5)  # or reading the wrong one would not show
        if weight.bias is not None:
            weight.bias.normal_()
        return weight

    def _float4_weight(self, kind: Float4, outputs: int, inputs: int) -> PackedWeight:
        """Its codes index a table."""
        form = float4_form(kind, inputs)
        weight = PackedWeight(outputs, [plan_packing(form, np.arange(inputs) // form.group_size)], None, self._device)
        weight.randomize()
        weight.scale += torch.randint_like(weight.scale, 3)  # or reading the wrong one would not show
        return weight

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self._dtype, device=self._device)

    def _floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float32, device=self._device)

    def _integers(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)
