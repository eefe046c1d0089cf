"""The numbers that a matrix stands for."""

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.weights import (
    Factor,
    FactorForm,
    Matrix,
    QuantizedForm,
    QuantizedRows,
    multiplier_values,
    to_float32,
)


def read_float32(matrix: Matrix, start: int, stop: int) -> NDArray[np.float32]:
    """The weights that some rows stand for, in whatever form they are stored."""
    form = matrix.form
    rows = matrix.read(start, stop)
    if not isinstance(rows, QuantizedRows):
        return to_float32(rows)
    assert isinstance(form, QuantizedForm)
    groups = matrix.group_index()
    if groups is None:
        groups = (np.arange(matrix.shape[1]) // form.group_size).astype(np.int32)
    weights = _factor_values(rows.scale, form.scale, groups) * form.values[rows.codes]
    if rows.offset and form.offset:
        weights -= _factor_values(rows.offset, form.offset, groups)
    return np.ascontiguousarray(weights, np.float32)


def _factor_values(factor: Factor, form: FactorForm, groups: NDArray[np.int32]) -> NDArray[np.float32]:
    values = factor.base.astype(np.float32)[:, groups // form.span]
    if factor.multiplier is not None:
        values *= multiplier_values(factor.multiplier, form.multiplier_type)[:, groups]
    return values
