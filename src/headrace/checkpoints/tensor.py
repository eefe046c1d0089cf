"""A tensor's place in a file, and reading parts of it."""

import math
import mmap
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.files import cut_off, open_file
from headrace.checkpoints.weights import FloatRows, FloatType, to_float32
from headrace.errors import CheckpointError

FLOAT_TYPES = ("float32", "float16", "bfloat16")
_HELD_AS = {"bfloat16": "uint16", "float8": "uint8", "e8m0": "uint8"}  # NumPy lacks these, so they come as their bits
_READABLE_TYPES = (*FLOAT_TYPES, "float8", "e8m0", "uint8", "int8", "int32")
_WINDOW_BYTES = 8 << 20  # how much of a file is mapped at once
_COMPARED_WEIGHTS = 1 << 18  # how many are compared at once; they stay in cache


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    offset: int
    dtype: str  # NumPy's name for it, "bfloat16", or a format's own name for a type that NumPy lacks
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self._element.itemsize

    def expect(self, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOAT_TYPES) -> "StoredTensor":
        if self.shape != shape:
            raise self.error(f"has shape {list(self.shape)}, but the model's settings call for {list(shape)}")
        if self.dtype not in dtypes:
            raise self.error(f"is of type {self.dtype}, which is not supported (only {', '.join(dtypes)})")
        return self

    def expect_whole(self) -> "StoredTensor":
        end = self.offset + self.size_bytes
        if end > self.path.stat().st_size:
            raise cut_off(self.path, end)
        return self

    def part(self, index: int) -> "StoredTensor":
        """One slice along the first axis."""
        self.expect(self.shape, _READABLE_TYPES)
        return replace(self, offset=self.offset + index * self._row_bytes, shape=self.shape[1:])

    def transposed(self) -> "StoredTensor":
        return _TransposedTensor(self.name, self.path, self.offset, self.dtype, self.shape[::-1])

    def equals(self, other: "StoredTensor") -> bool:
        """Whether both are float matrices with the same values."""
        if self.shape != other.shape or len(self.shape) != 2 or 0 in self.shape:
            return False
        if self.dtype not in FLOAT_TYPES or other.dtype not in FLOAT_TYPES:
            return False
        step = max(1, _COMPARED_WEIGHTS // self.shape[1])
        for start in range(0, self.shape[0], step):
            stop = min(start + step, self.shape[0])
            ours = self.read_rows(start, stop)
            theirs = other.read_rows(start, stop)
            if self.dtype == other.dtype:
                same = ours.tobytes() == theirs.tobytes()
            else:
                same = np.array_equal(to_float32(ours), to_float32(theirs))
            if not same:
                return False
        return True

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: tensor {self.name} {problem}")

    def read(self) -> NDArray[Any]:
        """A scalar comes as a vector of one."""
        return self.read_rows(0, self.shape[0] if self.shape else 1)

    def read_float32(self) -> NDArray[np.float32]:
        return to_float32(self.read())

    def read_rows(self, start: int, stop: int) -> NDArray[Any]:
        rows = np.empty((stop - start, *self.shape[1:]), self._element)
        with open_file(self.path) as file:
            file.seek(self.offset + start * self._row_bytes)
            if file.readinto(rows.data) != rows.nbytes:
                raise cut_off(self.path, self.offset + stop * self._row_bytes)
        return rows

    def read_columns(self, start: int, stop: int) -> NDArray[Any]:
        """Columns, each as a row. Maps the file a window at a time, as a system call for each row costs far more."""
        count, width = self.shape
        columns = np.empty((stop - start, count), self._element)
        step = max(1, _WINDOW_BYTES // self._row_bytes)
        with open_file(self.path) as file:
            for first in range(0, count, step):
                rows = min(step, count - first)
                begin = self.offset + first * self._row_bytes
                end = begin + rows * self._row_bytes
                page = begin - begin % mmap.ALLOCATIONGRANULARITY
                try:
                    window = mmap.mmap(file.fileno(), end - page, offset=page, access=mmap.ACCESS_READ)
                except ValueError:
                    raise cut_off(self.path, end) from None
                with window:
                    slab = np.ndarray((rows, width), self._element, window, begin - page)[:, start:stop].copy()
                columns[:, first : first + rows] = slab.T  # small enough to turn in the cache
        return columns

    @property
    def _element(self) -> np.dtype[Any]:
        return np.dtype(_HELD_AS.get(self.dtype, self.dtype))

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self._element.itemsize


class _TransposedTensor(StoredTensor):
    """A matrix whose rows are columns in the file."""

    def transposed(self) -> StoredTensor:
        return StoredTensor(self.name, self.path, self.offset, self.dtype, self.shape[::-1])

    def expect(self, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOAT_TYPES) -> StoredTensor:
        self.transposed().expect(shape[::-1], dtypes)  # so that an error gives the shape that the file has
        return self

    def read_rows(self, start: int, stop: int) -> NDArray[Any]:
        return self.transposed().read_columns(start, stop)


@dataclass(frozen=True)
class Tensors:
    """All the tensors of a checkpoint, by name. It notes which have been taken."""

    path: Path
    by_name: dict[str, StoredTensor]
    _taken: set[str] = field(default_factory=set, init=False)

    def __contains__(self, name: str) -> bool:
        return name in self.by_name

    def get(self, name: str) -> StoredTensor | None:
        return self[name] if name in self.by_name else None

    def __getitem__(self, name: str) -> StoredTensor:
        if name not in self.by_name:
            raise CheckpointError(f"{self.path}: tensor {name} is missing")
        self._taken.add(name)
        return self.by_name[name]

    def unread(self) -> list[str]:
        return sorted(self.by_name.keys() - self._taken)


class FloatMatrix:
    def __init__(self, tensor: StoredTensor, shape: tuple[int, int]) -> None:
        self._tensor = tensor.expect(shape)
        self.shape = shape
        self.form = cast(FloatType, tensor.dtype)

    def group_index(self) -> None:
        return None

    def read(self, start: int, stop: int) -> FloatRows:
        return self._tensor.read_rows(start, stop)
