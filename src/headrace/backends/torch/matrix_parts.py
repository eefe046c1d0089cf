"""Some rows or columns of a matrix that is still on disk."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.weights import Factor, FloatRows, Matrix, QuantizedForm, QuantizedRows
from headrace.models.blocks import Indices


def input_groups(matrix: Matrix, form: QuantizedForm) -> NDArray[np.int32]:
    groups = matrix.group_index()
    return np.arange(matrix.shape[1], dtype=np.int32) // form.group_size if groups is None else groups


class Rows:
    """Some rows of a matrix, in ascending order."""

    def __init__(self, whole: Matrix, rows: Indices) -> None:
        self._whole = whole
        self._rows = rows
        self.shape = (len(rows), whole.shape[1])
        self.form = whole.form

    def group_index(self) -> NDArray[np.int32] | None:
        return self._whole.group_index()

    def read(self, start: int, stop: int) -> FloatRows | QuantizedRows:
        first = int(self._rows[start])
        last = int(self._rows[stop - 1])
        span = self._whole.read(first, last + 1)
        kept = self._rows[start:stop] - first
        if not isinstance(span, QuantizedRows):
            return span[kept]

        def cut(factor: Factor) -> Factor:
            return Factor(factor.base[kept], None if factor.multiplier is None else factor.multiplier[kept])

        return QuantizedRows(span.codes[kept], cut(span.scale), cut(span.offset) if span.offset else None)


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
