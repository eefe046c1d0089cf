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
from headrace.backends.torch.columns import input_groups
from headrace.backends.torch.packing import Packing, factor_type, plan_packing
from headrace.checkpoints.weights import (
    FloatRows,
    Matrix,
    QuantizedForm,
    QuantizedRows,
    multiplier_values,
    storage_text,
)
from headrace.errors import CheckpointError
from headrace.models.blocks import Linear

RUN_WEIGHTS = 1 << 22  # read and packed at a time
LOAD_THREADS = 4
TABLE_ZERO = 128  # a table's values are held as unsigned bytes
EVERY_BYTE = np.arange(256, dtype=np.uint8).view(np.int8)


class DenseWeight:
    def __init__(self, shape: tuple[int, int], bias: Tensor | None, dtype: torch.dtype, device: torch.device) -> None:
        self.values = torch.empty(shape, dtype=dtype, device=device)
        self.outputs = shape[0]
        self.bias = bias
        self.bytes = self.values.nbytes
        self.held_as = str(dtype).removeprefix("torch.")

    def write(self, first: int, rows: FloatRows | QuantizedRows) -> None:
        assert not isinstance(rows, QuantizedRows)
        values = torch.from_numpy(rows)
        self.values[first : first + len(rows)] = values.view(torch.bfloat16) if rows.dtype == np.uint16 else values

    def randomize(self) -> None:
        self.values.normal_(std=1 / math.sqrt(self.values.shape[1]))

    def rows(self, which: Tensor | slice) -> Tensor:
        return self.values[which]


class PackedWeight:
    """`weight[row, k] = scale[k // run, row] * (code[row, k] - zero) - offset[k // run, row]`, for packed inputs k.

    With a `table`, a code is replaced by its entry there. With `scale_values`, a scale is a byte that stands for its
    entry there, times `row_scale[row]`. The rows are split evenly among the packings.
    """

    held_as = ""

    def __init__(self, outputs: int, packings: Sequence[Packing], bias: Tensor | None, device: torch.device) -> None:
        def factor(type_name: str) -> Tensor:
            return torch.empty((len(packing.groups), outputs), dtype=getattr(torch, type_name), device=device)

        packing = packings[0]
        if any((other.run, len(other.order)) != (packing.run, len(packing.order)) for other in packings):
            raise CheckpointError("the experts of a layer are quantised in groups of different sizes")
        form = packing.form
        self.outputs = outputs
        self.bits = form.bits
        self.zero = TABLE_ZERO if form.table else form.zero
        self.run = packing.run
        self.codes = torch.empty((outputs, len(packing.order) * form.bits // 8), dtype=torch.uint8, device=device)
        self.table = torch.tensor(form.values + TABLE_ZERO, dtype=torch.uint8, device=device) if form.table else None
        self.scale = factor("uint8" if packing.has_byte_scales else factor_type(form.scale))
        self.scale_values = None
        self.row_scale = None
        if packing.has_byte_scales:
            self.scale_values = torch.tensor(multiplier_values(EVERY_BYTE, form.scale.multiplier_type), device=device)
            self.row_scale = torch.empty(outputs, dtype=torch.float32, device=device)
        self.offset = factor(factor_type(form.offset)) if form.offset else None
        self.bias = bias
        tensors = (self.codes, self.scale, self.row_scale, self.offset)
        self.bytes = sum(tensor.nbytes for tensor in tensors if tensor is not None)

        self._packings = packings if len(set(packings)) > 1 else [packing]
        self.orders = None  # [packings, packed inputs]
        if any(each.reorders for each in self._packings):
            self.orders = torch.from_numpy(np.stack([each.order for each in self._packings])).to(device)

    def write(self, first: int, rows: FloatRows | QuantizedRows) -> None:
        assert isinstance(rows, QuantizedRows)
        packing = self._packings[first * len(self._packings) // self.outputs]
        form = packing.form
        span = slice(first, first + len(rows.codes))
        self.codes[span] = torch.from_numpy(packing.pack_codes(rows.codes))
        if self.row_scale is None:
            self.scale[:, span] = torch.from_numpy(packing.pack_factor(rows.scale, form.scale))
        else:
            assert rows.scale.multiplier is not None
            self.scale[:, span] = torch.from_numpy(rows.scale.multiplier[:, packing.groups].view(np.uint8).T)
            self.row_scale[span] = torch.tensor(rows.scale.base[:, 0])
        if self.offset is not None:
            assert rows.offset and form.offset
            self.offset[:, span] = torch.from_numpy(packing.pack_factor(rows.offset, form.offset))

    def randomize(self) -> None:
        packing = self._packings[0]
        self.codes.random_(1, 1 << self.bits)
        if self.bits == 4:
            self.codes.add_(torch.randint_like(self.codes, 1, 16), alpha=16)
        scale = 1 / math.sqrt(np.square(packing.form.values[1:], dtype=np.float64).mean() * len(packing.order))
        if self.row_scale is None:
            self.scale.fill_(scale)
        else:
            self.scale.fill_(multiplier_values(EVERY_BYTE, packing.form.scale.multiplier_type).tolist().index(1))
            self.row_scale.fill_(scale)
        if self.offset is not None:
            self.offset.zero_()

    def rows(self, which: Tensor | slice) -> Tensor:
        """float32 [rows, packed inputs]."""
        codes = self.codes[which]
        if self.bits == 4:
            codes = torch.stack((codes & 15, codes >> 4), dim=-1)
        codes = codes.view(len(codes), -1, self.run)
        if self.table is not None:
            codes = self.table[codes.int()]
        values = codes.float() - self.zero
        scale = self.scale.T[which]
        if self.scale_values is not None and self.row_scale is not None:
            scale = self.scale_values[scale.int()] * self.row_scale[which][:, None]
        values *= scale[..., None]
        return (values if self.offset is None else values - self.offset.T[which][..., None]).flatten(1)

    def arrange(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        """Activations in the order of the packed inputs. Padding at the end may be left off.

        Where there are several packings, `ends` says where the rows for each one end.
        """
        if self.orders is None:
            return x
        padded = torch.nn.functional.pad(x, (0, 1))
        if len(self.orders) == 1:
            return padded[:, self.orders[0]]
        assert ends is not None
        rows = torch.arange(len(x), dtype=ends.dtype, device=x.device)
        return padded[rows[:, None], self.orders[torch.searchsorted(ends, rows, right=True)]]


Weight = DenseWeight | PackedWeight


class Weights:
    """Allocates first and reads later. On the meta device, that gives a model's size without taking any memory."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self._places: dict[Weight, list[Matrix]] = {}
        self._packings: dict[Hashable, Packing] = {}

    @property
    def bytes(self) -> int:
        return sum(weight.bytes for weight in self._places)

    def describe(self) -> str:
        kinds = {storage_text(each.form, weight.held_as) for weight, stack in self._places.items() for each in stack}
        return f"{' and '.join(sorted(kinds))}, {size_text(self.bytes)}"

    def allocate(self, groups: Sequence[Sequence[Linear]], dtype: torch.dtype) -> list[Weight]:
        """A group's linears read one input, and neighbours that are stored alike are stacked, to be one product.

        Each weight has that stack of the first group, then that of the second, and so on.
        """
        places = range(len(groups[0]))
        runs = [list(run) for _, run in groupby(places, lambda place: [_storage(group[place]) for group in groups])]
        return [self._stack([[group[place] for place in run] for group in groups], dtype) for run in runs]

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

    def _stack(self, groups: list[list[Linear]], dtype: torch.dtype) -> Weight:
        linears = [linear for group in groups for linear in group]
        matrices = [linear.weight for linear in linears]
        outputs = sum(matrix.shape[0] for matrix in matrices)
        bias = None
        if any(linear.bias is not None for linear in linears):
            biases = [np.zeros(linear.weight.shape[0]) if linear.bias is None else linear.bias for linear in linears]
            bias = torch.from_numpy(np.concatenate(biases)).to(self.device, dtype)
        weight: Weight
        if isinstance(matrices[0].form, QuantizedForm):
            weight = PackedWeight(outputs, [self._packing(group[0]) for group in groups], bias, self.device)
        else:
            weight = DenseWeight((outputs, matrices[0].shape[1]), bias, dtype, self.device)
        self._places[weight] = matrices
        return weight

    def _packing(self, linear: Linear) -> Packing:
        """Matrices that are stored alike share one."""
        form = linear.weight.form
        assert isinstance(form, QuantizedForm)
        storage = _storage(linear)
        if storage not in self._packings:
            self._packings[storage] = plan_packing(form, input_groups(linear.weight, form))
        return self._packings[storage]


def _storage(linear: Linear) -> Hashable:
    form = linear.weight.form
    return (form, input_groups(linear.weight, form).tobytes()) if isinstance(form, QuantizedForm) else None


def _copy_rows(weight: Weight, first: int, matrix: Matrix, start: int, stop: int) -> None:
    weight.write(first + start, matrix.read(start, stop))
