"""Keeps the few units of an MLP that int8 would spoil exact, as a small MLP beside it.

Trained models have a handful of units whose weights are many times the others'. They write huge values into the
residual stream and later cancel them, so that a rounding error of 1% in one can be all that remains.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cpu.weights import Weights, row_runs
from headrace.checkpoints.weights import FloatRows, FloatType, Matrix, QuantizedForm
from headrace.models.blocks import Experts, Linear, Mlp, Model

HEAVY = 8  # times the median unit's scale of up, times that of gate. Ordinary units reach 4, and these 10 to 60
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


class SplitMlp(NamedTuple):
    """Their sum is the MLP."""

    light: Mlp
    heavy: Mlp


def split_heavy_units(model: Model, weights: Weights) -> dict[Mlp, SplitMlp]:
    """Takes them out of the loaded `weights`. Each MLP that had some is then to be replaced by its entry here."""
    splits = {}
    for body in model.bodies:
        if not isinstance(body, Mlp | Experts):
            continue
        mlps = body.experts if isinstance(body, Experts) else (body,)
        if not all(weights[linear.weight].is_rounded_here for mlp in mlps for linear in _unit_linears(mlp)):
            continue
        sizes = [_relative_sizes(mlp, weights) for mlp in mlps]
        counts = [min(np.count_nonzero(each > HEAVY), MAX_UNITS) for each in sizes]
        for mlp, each, count in zip(mlps, sizes, counts, strict=True):
            if count:
                largest = np.argsort(-each, kind="stable")[: max(counts)]  # the parts of experts have one shape too
                splits[mlp] = _take_units(mlp, largest, weights)
    return splits


def _unit_linears(mlp: Mlp) -> list[Linear]:
    return [linear for linear in (mlp.gate, mlp.up, mlp.down) if linear]


def _relative_sizes(mlp: Mlp, weights: Weights) -> NDArray[np.float64]:
    """Each unit's, over the median unit's."""
    sizes: NDArray[np.float64] = np.array(weights[mlp.up.weight].native.scales())
    if mlp.gate:
        sizes *= weights[mlp.gate.weight].native.scales()
    return sizes / (float(np.median(sizes)) or np.inf)


def _take_units(mlp: Mlp, units: NDArray[np.intp], weights: Weights) -> SplitMlp:
    gate = _take_rows(mlp.gate, units, weights) if mlp.gate else None
    down = mlp.down.with_inputs(_take_columns(mlp.down.weight, units, weights), units)  # its bias stays behind
    heavy = Mlp(gate, _take_rows(mlp.up, units, weights), down, mlp.activation)
    weights.load_exact([linear.weight for linear in heavy.linears])
    light_gate = _without_bias(mlp.gate, units) if mlp.gate else None
    return SplitMlp(replace(mlp, gate=light_gate, up=_without_bias(mlp.up, units)), heavy)


def _without_bias(linear: Linear, units: NDArray[np.intp]) -> Linear:
    if linear.bias is None:
        return linear
    bias = linear.bias.copy()
    bias[units] = 0
    return replace(linear, bias=bias)


def _take_rows(linear: Linear, units: NDArray[np.intp], weights: Weights) -> Linear:
    matrix = linear.weight
    rows = []
    for unit in units.tolist():
        row = cast(FloatRows, matrix.read(unit, unit + 1))
        rows.append(row)
        weights[matrix].native.write_floats(unit, np.zeros_like(row))
    return linear.with_outputs(_Excerpt(np.concatenate(rows), matrix.form), units)


def _take_columns(matrix: Matrix, units: NDArray[np.intp], weights: Weights) -> Matrix:
    columns = []
    for start, stop in row_runs(matrix):
        rows = cast(FloatRows, matrix.read(start, stop)).copy()
        columns.append(rows.take(units, axis=1))
        rows[:, units] = 0
        weights[matrix].native.write_floats(start, rows)
    return _Excerpt(np.concatenate(columns), matrix.form)
