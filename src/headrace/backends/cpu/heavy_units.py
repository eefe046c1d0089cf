"""Keeps the few units of an MLP that int8 would spoil exact, as a small MLP beside it.

Trained models have a handful of units whose weights are many times the others'. They write huge values into the
residual stream and later cancel them, so that a rounding error of 1% in one can be all that remains.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cpu.weights import Weights, row_runs
from headrace.checkpoints.weights import FloatRows, FloatType, Matrix, QuantizedForm
from headrace.models.blocks import Linear, Mlp, Model

HEAVY = 8  # times the median unit's product of gate and up scales. Ordinary units reach 4, and these 10 to 60
MAX_UNITS = 32  # of one MLP; bounds the cost


@dataclass(frozen=True, eq=False)
class _Excerpt:
    """A matrix in memory."""

    rows: FloatRows
    form: FloatType | QuantizedForm

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.rows.shape[1]

    def group_index(self) -> None:
        return None

    def read(self, start: int, stop: int) -> FloatRows:
        return self.rows[start:stop]


def split_heavy_units(model: Model, weights: Weights) -> dict[Mlp, Mlp]:
    """Takes them out of the loaded `weights`. Each MLP that had some is then the sum of itself and its entry here."""
    parts = {}
    for block in model.bodies:
        if not isinstance(block, Mlp):
            continue
        units = _heavy_units(block, weights)
        if len(units):
            gate = _take_rows(block.gate.weight, units, weights)
            up = _take_rows(block.up.weight, units, weights)
            down = _take_columns(block.down.weight, units, weights)
            weights.load_exact([gate, up, down])
            parts[block] = Mlp(Linear(gate), Linear(up), Linear(down))
    return parts


def _heavy_units(block: Mlp, weights: Weights) -> NDArray[np.intp]:
    if not block.gate or not all(
        weights[linear.weight].is_rounded_here and linear.bias is None for linear in block.linears
    ):
        return np.empty(0, np.intp)
    sizes = np.multiply(weights[block.gate.weight].native.scales(), weights[block.up.weight].native.scales())
    largest = np.argsort(-sizes, kind="stable")[:MAX_UNITS]
    return largest[: np.count_nonzero(sizes > HEAVY * np.median(sizes))]


def _take_rows(matrix: Matrix, units: NDArray[np.intp], weights: Weights) -> Matrix:
    rows = []
    for unit in units.tolist():
        row = cast(FloatRows, matrix.read(unit, unit + 1))
        rows.append(row)
        weights[matrix].native.write_floats(unit, np.zeros_like(row))
    return _Excerpt(np.concatenate(rows), matrix.form)


def _take_columns(matrix: Matrix, units: NDArray[np.intp], weights: Weights) -> Matrix:
    columns = []
    for start, stop in row_runs(matrix):
        rows = cast(FloatRows, matrix.read(start, stop)).copy()
        columns.append(rows.take(units, axis=1))
        rows[:, units] = 0
        weights[matrix].native.write_floats(start, rows)
    return _Excerpt(np.concatenate(columns), matrix.form)
