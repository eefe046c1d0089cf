"""Matrices on the device, and streaming a checkpoint into them. Quantised ones stay packed; none is quantised here."""

import math
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from headrace.backends.cpu.memory_plan import size_text
from headrace.backends.interface import Progress
from headrace.backends.torch.packing import Packing, factor_type, plan_packing
from headrace.backends.torch.sharding import input_groups
from headrace.checkpoints.dummy import code_scale
from headrace.checkpoints.weights import FactorForm, FloatRows, Matrix, QuantizedForm, QuantizedRows
from headrace.models.blocks import Linear

RUN_WEIGHTS = 1 << 22  # read and packed at a time
LOAD_THREADS = 4


class DenseWeight:
    def __init__(self, shape: tuple[int, int], bias: Tensor | None, dtype: torch.dtype, device: torch.device) -> None:
        self.values = torch.empty(shape, dtype=dtype, device=device)
        self.bias = bias
        self.bytes = self.values.nbytes
        self.storage = str(dtype).removeprefix("torch.")

    def write(self, first: int, rows: FloatRows | QuantizedRows) -> None:
        assert not isinstance(rows, QuantizedRows)
        values = torch.from_numpy(rows)
        self.values[first : first + len(rows)] = values.view(torch.bfloat16) if rows.dtype == np.uint16 else values

    def randomize(self) -> None:
        self.values.normal_(std=1 / math.sqrt(self.values.shape[1]))

    def rows(self, which: Tensor) -> Tensor:
        return self.values[which]


class PackedWeight:
    """`weight[row, k] = scale[k // run, row] * (code[row, k] - zero) - offset[k // run, row]`, for packed inputs k."""

    def __init__(self, outputs: int, packing: Packing, bias: Tensor | None, device: torch.device) -> None:
        def factor(form: FactorForm) -> Tensor:
            return torch.empty((len(packing.groups), outputs), dtype=getattr(torch, factor_type(form)), device=device)

        form = packing.form
        self.bits = form.bits
        self.zero = form.zero
        self.run = packing.run
        self.codes = torch.empty((outputs, len(packing.order) * form.bits // 8), dtype=torch.uint8, device=device)
        self.scale = factor(form.scale)
        self.offset = factor(form.offset) if form.offset else None
        self.bias = bias
        self.bytes = sum(tensor.nbytes for tensor in (self.codes, self.scale, self.offset) if tensor is not None)
        self.storage = f"{form.bits}-bit as stored"
        self.order = torch.from_numpy(packing.order).to(device) if packing.reorders else None
        self._packing = packing

    def write(self, first: int, rows: FloatRows | QuantizedRows) -> None:
        assert isinstance(rows, QuantizedRows)
        packing = self._packing
        form = packing.form
        span = slice(first, first + len(rows.codes))
        self.codes[span] = torch.from_numpy(packing.pack_codes(rows.codes))
        self.scale[:, span] = torch.from_numpy(packing.pack_factor(rows.scale, form.scale))
        if self.offset is not None:
            assert rows.offset and form.offset
            self.offset[:, span] = torch.from_numpy(packing.pack_factor(rows.offset, form.offset))

    def randomize(self) -> None:
        self.codes.random_(1, 1 << self.bits)
        if self.bits == 4:
            self.codes.add_(torch.randint_like(self.codes, 1, 16), alpha=16)
        self.scale.fill_(code_scale(self.zero, len(self._packing.order)))
        if self.offset is not None:
            self.offset.zero_()

    def rows(self, which: Tensor | slice) -> Tensor:
        """float32 [rows, packed inputs]."""
        codes = self.codes[which]
        if self.bits == 4:
            codes = torch.stack((codes & 15, codes >> 4), dim=-1)
        values = (codes.view(len(codes), -1, self.run).float() - self.zero) * self.scale.T[which][..., None]
        return (values if self.offset is None else values - self.offset.T[which][..., None]).flatten(1)

    def arrange(self, x: Tensor) -> Tensor:
        """Activations in the order of the packed inputs. Padding at the end may be left off."""
        return x if self.order is None else torch.nn.functional.pad(x, (0, 1))[:, self.order]


Weight = DenseWeight | PackedWeight


class Weights:
    """Allocates first and reads later. On the meta device, that gives a model's size without taking any memory."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self._places: dict[Weight, list[Matrix]] = {}

    @property
    def bytes(self) -> int:
        return sum(weight.bytes for weight in self._places)

    def describe(self) -> str:
        return f"{' and '.join(sorted({weight.storage for weight in self._places}))}, {size_text(self.bytes)}"

    def allocate(self, *linears: Linear) -> list[Weight]:
        """For linears that read one input. Neighbours that are stored alike are stacked, to be one product."""
        return [self._stack(list(alike)) for _, alike in groupby(linears, _storage)]

    def load(self, progress: Progress) -> None:
        runs = []
        for weight, matrices in self._places.items():
            first = 0
            for matrix in matrices:
                outputs = matrix.shape[0]
                step = max(RUN_WEIGHTS // matrix.shape[1], 1)
                runs += [(weight, first, matrix, at, min(at + step, outputs)) for at in range(0, outputs, step)]
                first += outputs

        with ThreadPoolExecutor(LOAD_THREADS) as executor:
            total = self.bytes
            reported = -1
            for done, _ in enumerate(executor.map(lambda run: _copy_rows(*run), runs), 1):
                percent = 100 * done // len(runs)
                if percent > reported:
                    reported = percent
                    progress(total * percent // 100, total)

    def randomize(self, seed: int) -> None:
        """In place of `load`, on the device itself: the host would take many minutes over a large model."""
        torch.manual_seed(seed)
        for weight in self._places:
            weight.randomize()

    def _stack(self, linears: Sequence[Linear]) -> Weight:
        matrices = [linear.weight for linear in linears]
        outputs = sum(matrix.shape[0] for matrix in matrices)
        form = matrices[0].form
        bias = None
        if any(linear.bias is not None for linear in linears):
            biases = [np.zeros(linear.weight.shape[0]) if linear.bias is None else linear.bias for linear in linears]
            bias = torch.from_numpy(np.concatenate(biases)).to(self.device, self.dtype)
        weight: Weight
        if isinstance(form, QuantizedForm):
            weight = PackedWeight(outputs, plan_packing(form, input_groups(matrices[0], form)), bias, self.device)
        else:
            weight = DenseWeight((outputs, matrices[0].shape[1]), bias, self.dtype, self.device)
        self._places[weight] = matrices
        return weight


def _storage(linear: Linear) -> Hashable:
    form = linear.weight.form
    return (form, input_groups(linear.weight, form).tobytes()) if isinstance(form, QuantizedForm) else None


def _copy_rows(weight: Weight, first: int, matrix: Matrix, start: int, stop: int) -> None:
    weight.write(first + start, matrix.read(start, stop))
