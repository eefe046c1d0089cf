"""Streams a checkpoint's matrices into the layout that the kernels read."""

import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cpu import kernels
from headrace.backends.cpu.memory_plan import size_text
from headrace.backends.interface import Progress
from headrace.checkpoints.exact import read_float32
from headrace.checkpoints.weights import FactorForm, Matrix, QuantizedForm, QuantizedRows, row_type, storage_text

RUN_WEIGHTS = 1 << 20  # read and packed at a time: the temporaries stay in cache
MAX_LOAD_THREADS = 8  # each holds temporaries, and the disk bounds more
GROUP_MULTIPLE = 16  # the kernels' smallest group


@dataclass(eq=False)
class PackedMatrix:
    layout: kernels.MatrixLayout
    storage: str  # for people
    order: NDArray[np.int32] | None = None  # packed input k is the model's input order[k], or padding where that is -1
    input_gains: NDArray[np.float32] | None = None  # the packed weights are the model's divided by these
    native: kernels.Matrix = field(init=False)

    @property
    def is_rounded_here(self) -> bool:
        return self.layout.storage == kernels.Storage.rotated8

    @property
    def holds_codes(self) -> bool:
        return self.layout.storage in (kernels.Storage.codes8, kernels.Storage.codes4)

    def shares_input_with(self, other: "PackedMatrix") -> bool:
        """Whether one rounding of the activations serves both."""
        if self.input_gains is not other.input_gains:
            return False
        if self.order is None or other.order is None:
            return self.order is other.order and self.layout.same_input_form(other.layout)
        return np.array_equal(self.order, other.order) and self.layout.same_input_form(other.layout)


class Weights:
    """Plans the layout when it is made, so that the size is known before `load` reads anything."""

    def __init__(self, matrices: Iterable[Matrix], keep_floats: bool, exact: Iterable[Matrix] = ()) -> None:
        """Those that are `exact` are held as floats, whatever their form."""
        # By identity, so that a tied matrix is loaded once.
        exact_plans = {id(matrix): (matrix, _plan_exact(matrix)) for matrix in exact}
        plans = {id(matrix): (matrix, _plan(matrix, keep_floats)) for matrix in matrices}
        self._matrices = plans | exact_plans
        self.bytes = sum(packed.layout.bytes() for _, packed in self._matrices.values())
        kinds = sorted({packed.storage for key, (_, packed) in plans.items() if key not in exact_plans})
        self.description = f"{' and '.join(kinds)}, {size_text(self.bytes)}"

    def __getitem__(self, matrix: Matrix) -> PackedMatrix:
        return self._matrices[id(matrix)][1]

    def load(self, threads: int, progress: Progress) -> None:
        arena = kernels.Arena(self.bytes)
        runs = []
        for matrix, packed in self._matrices.values():
            packed.native = kernels.Matrix(packed.layout, arena)
            runs += [(matrix, packed, start, stop) for start, stop in row_runs(matrix)]

        with ThreadPoolExecutor(min(threads, MAX_LOAD_THREADS)) as executor:
            reported = -1
            for done, _ in enumerate(executor.map(lambda run: _pack_rows(*run), runs), 1):
                percent = 100 * done // len(runs)
                if percent > reported:
                    reported = percent
                    progress(self.bytes * percent // 100, self.bytes)

    def load_exact(self, matrices: Iterable[Matrix]) -> None:
        """Add some small float matrices."""
        exact = Weights(matrices, keep_floats=True)
        exact.load(1, lambda done, total: None)
        self._matrices |= exact._matrices


def row_runs(matrix: Matrix) -> list[tuple[int, int]]:
    outputs, inputs = matrix.shape
    step = max(RUN_WEIGHTS // inputs // kernels.PANEL_WIDTH, 1) * kernels.PANEL_WIDTH
    return [(start, min(start + step, outputs)) for start in range(0, outputs, step)]


def _plan(matrix: Matrix, keep_floats: bool) -> PackedMatrix:
    form = matrix.form
    if isinstance(form, QuantizedForm):
        return _plan_codes(matrix, form)
    if keep_floats:
        return _plan_exact(matrix)
    return PackedMatrix(kernels.MatrixLayout(*matrix.shape, kernels.Storage.rotated8), f"int8 (from {form})")


def _plan_exact(matrix: Matrix) -> PackedMatrix:
    form = matrix.form
    held_as = "float32" if isinstance(form, QuantizedForm) else row_type(form)
    layout = kernels.MatrixLayout(*matrix.shape, kernels.Storage[held_as])
    return PackedMatrix(layout, storage_text(form, f"exact {held_as}"))


def _plan_codes(matrix: Matrix, form: QuantizedForm) -> PackedMatrix:
    outputs, inputs = matrix.shape
    group_size = form.group_size
    groups = matrix.group_index()
    order = None
    if groups is not None or group_size % GROUP_MULTIPLE:
        if groups is None:
            groups = (np.arange(inputs) // group_size).astype(np.int32)
        group_size, order = _regroup(groups, group_count=math.ceil(inputs / group_size))
        inputs = len(order)
    scale = _factor_layout(form.scale)
    if form.table:
        layout = kernels.MatrixLayout(outputs, inputs, form.table, group_size, scale)
    else:
        offset = None if form.offset is None else _factor_layout(form.offset)
        layout = kernels.MatrixLayout(outputs, inputs, form.bits, form.zero, group_size, scale, offset)
    return PackedMatrix(layout, storage_text(form), order)


def _regroup(groups: NDArray[np.integer], group_count: int) -> tuple[int, NDArray[np.int32]]:
    """Order the inputs so that each group is one run, padded to a size that the kernels take."""
    sizes = np.bincount(groups, minlength=group_count)
    group_size = math.ceil(int(sizes.max()) / GROUP_MULTIPLE) * GROUP_MULTIPLE
    order = np.full((group_count, group_size), -1, np.int32)
    order[np.arange(group_size) < sizes[:, None]] = np.argsort(groups, kind="stable")
    return group_size, order.ravel()


def _factor_layout(form: FactorForm) -> kernels.FactorLayout:
    multiplier = kernels.Multiplier[form.multiplier_type if form.has_multiplier else "none"]
    return kernels.FactorLayout(form.dtype == "float16", form.span, multiplier)


def _pack_rows(matrix: Matrix, packed: PackedMatrix, start: int, stop: int) -> None:
    is_widened = isinstance(matrix.form, QuantizedForm) and not packed.holds_codes
    rows = read_float32(matrix, start, stop) if is_widened else matrix.read(start, stop)
    if not isinstance(rows, QuantizedRows):
        packed.native.write_floats(start, rows)
        return
    # Padding meets an activation of zero, so any code will do there.
    packed.native.write_codes(start, rows.codes if packed.order is None else rows.codes.take(packed.order, axis=1))
    for is_offset, factor in ((False, rows.scale), (True, rows.offset)):
        if factor is not None:
            packed.native.write_factor(is_offset, start, factor.base, factor.multiplier)
