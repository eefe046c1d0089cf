"""Some columns of a matrix that is still on disk, and the groups that they are in."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.weights import FloatRows, Matrix, QuantizedForm, QuantizedRows
from headrace.models.blocks import Indices


def input_groups(matrix: Matrix, form: QuantizedForm) -> NDArray[np.int32]:
    groups = matrix.group_index()
    return np.arange(matrix.shape[1], dtype=np.int32) // form.group_size if groups is None else groups


class Columns:
    """Some columns of a matrix. Groups keep the numbers that they have in the whole."""

    def __init__(self, whole: Matrix, columns: Indices) -> None:
        self._whole = whole
        self._columns = columns
        self.shape = (whole.shape[0], len(columns))
        self.form = whole.form

    def group_index(self) -> NDArray[np.int32] | None:
        return input_groups(self._whole, self.form)[self._columns] if isinstance(self.form, QuantizedForm) else None

    def read(self, start: int, stop: int) -> FloatRows | QuantizedRows:
        rows = self._whole.read(start, stop)
        if isinstance(rows, QuantizedRows):
            return replace(rows, codes=rows.codes.take(self._columns, axis=1))
        return rows.take(self._columns, axis=1)
