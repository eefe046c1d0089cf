"""Matrices that are derived from a checkpoint's as their rows are read."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.weights import Factor, FloatRows, FloatType, Matrix, QuantizedForm, QuantizedRows, to_float32


class RowRun:
    """`count` rows of a matrix, from row `first` on."""

    def __init__(self, whole: Matrix, first: int, count: int) -> None:
        self._whole = whole
        self._first = first
        self.shape = (count, whole.shape[1])
        self.form = whole.form

    def group_index(self) -> NDArray[np.int32] | None:
        return self._whole.group_index()

    def read(self, start: int, stop: int) -> FloatRows | QuantizedRows:
        return self._whole.read(self._first + start, self._first + stop)


class RowSelection:
    """Rows of a matrix in any order. Neighbours should lie near each other, as the rows between them are read too."""

    def __init__(self, whole: Matrix, rows: NDArray[np.intp]) -> None:
        self._whole = whole
        self._rows = rows
        self.shape = (len(rows), whole.shape[1])
        self.form = whole.form

    def group_index(self) -> NDArray[np.int32] | None:
        return self._whole.group_index()

    def read(self, start: int, stop: int) -> FloatRows | QuantizedRows:
        wanted = self._rows[start:stop]
        first = int(wanted.min())
        rows = self._whole.read(first, int(wanted.max()) + 1)
        places = wanted - first
        if not isinstance(rows, QuantizedRows):
            return rows[places]
        offset = _rows_of(rows.offset, places) if rows.offset else None
        return QuantizedRows(rows.codes[places], _rows_of(rows.scale, places), offset)


class ScaledMatrix:
    """A matrix times a number. Floats and scales widen to float32 to hold the product; codes stay as they are."""

    def __init__(self, plain: Matrix, gain: float) -> None:
        self._plain = plain
        self._gain = np.float32(gain)
        self.shape = plain.shape
        self.form = _widened(plain.form)

    def group_index(self) -> NDArray[np.int32] | None:
        return self._plain.group_index()

    def read(self, start: int, stop: int) -> FloatRows | QuantizedRows:
        rows = self._plain.read(start, stop)
        if not isinstance(rows, QuantizedRows):
            return to_float32(rows) * self._gain
        offset = self._scaled(rows.offset) if rows.offset else None
        return QuantizedRows(rows.codes, self._scaled(rows.scale), offset)

    def _scaled(self, factor: Factor) -> Factor:
        return Factor(factor.base.astype(np.float32) * self._gain, factor.multiplier)


def _widened(form: FloatType | QuantizedForm) -> FloatType | QuantizedForm:
    if not isinstance(form, QuantizedForm):
        return form if form == "float8" else "float32"  # the rows of both are float32
    offset = replace(form.offset, dtype="float32") if form.offset else None
    return replace(form, scale=replace(form.scale, dtype="float32"), offset=offset)


def _rows_of(factor: Factor, places: NDArray[np.intp]) -> Factor:
    multiplier = None if factor.multiplier is None else factor.multiplier[places]
    return Factor(factor.base[places], multiplier)
