"""The one layout in which quantised matrices lie on the device, whatever their groups were in the checkpoint.

Inputs are ordered so that each run of `run` of them lies in one group, and every run has its own copy of the group's
factors. That covers scattered groups, groups of any size, and groups that a rank has only a part of.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.torch.tiles import ceil_div
from headrace.checkpoints.weights import Factor, FactorForm, QuantizedForm, multiplier_values

BLOCK_INPUTS = 128  # the kernel takes this many inputs at a time, so rows are padded to a multiple
RUNS = (128, 64, 32, 16)


@dataclass(frozen=True, eq=False)
class Packing:
    form: QuantizedForm
    run: int
    groups: NDArray[np.int64]  # of each run
    order: NDArray[np.int64]  # packed input k is the model's input order[k], or padding where that is -1
    has_byte_scales: bool  # a row's scales are one float, and a multiplier for each run that stays a byte

    @property
    def reorders(self) -> bool:
        return bool(((self.order != np.arange(len(self.order))) & (self.order >= 0)).any())

    def pack_codes(self, codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """4-bit codes go two to a byte, the first in the low half. Padding meets activations of zero."""
        codes = codes.take(self.order, axis=1)
        return codes if self.form.bits == 8 else codes[:, 0::2] | codes[:, 1::2] << np.uint8(4)

    def pack_factor(self, factor: Factor, form: FactorForm) -> NDArray[Any]:
        """[runs, rows], without rounding."""
        values = factor.base[:, self.groups // form.span].astype(factor_type(form))
        if factor.multiplier is not None:
            values *= multiplier_values(factor.multiplier[:, self.groups], form.multiplier_type)
        return values.T


def factor_type(form: FactorForm) -> str:
    return "float32" if form.has_multiplier else form.dtype


def plan_packing(form: QuantizedForm, input_groups: NDArray[np.int32]) -> Packing:
    """Takes the length of run that needs the fewest bytes: long ones need more padding, short ones more factors."""
    sizes = np.bincount(input_groups)
    has_byte_scales = form.scale.multiplier_type != "int8" and form.scale.span >= len(sizes)
    factor_bytes = 1 if has_byte_scales else np.dtype(factor_type(form.scale)).itemsize
    if form.offset:
        factor_bytes += np.dtype(factor_type(form.offset)).itemsize
    runs_by_length = {run: (sizes + run - 1) // run for run in RUNS}  # of each group
    run = min(RUNS, key=lambda run: int(runs_by_length[run].sum()) * (run * form.bits // 8 + factor_bytes))

    runs = runs_by_length[run]
    length = ceil_div(int(runs.sum()) * run, BLOCK_INPUTS) * BLOCK_INPUTS
    padding = runs * run - sizes
    places = np.arange(len(input_groups)) + np.repeat(padding.cumsum() - padding, sizes)
    order = np.full(length, -1, np.int64)
    order[places] = np.argsort(input_groups, kind="stable")
    groups = np.repeat(np.arange(len(sizes), dtype=np.int64), runs)
    return Packing(form, run, np.pad(groups, (0, length // run - len(groups))), order, has_byte_scales)
