"""The header of a GGUF file. The format's own library takes seconds to open one."""

import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

from headrace.checkpoints.files import cut_off, open_file
from headrace.checkpoints.layout import adapter_error
from headrace.errors import CheckpointError

_U32 = 4
_STRING = 8
_ARRAY = 9
_U64 = 10
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", _U32: "I", 5: "i", 6: "f", 7: "?", _U64: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")
_MAX_HEADER_BYTES = 1 << 28  # many times the largest vocabulary; bounds the work that a damaged count can cause


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # outermost first
    type_id: int
    offset: int  # from the start of the data


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[TensorEntry]
    data_start: int


def read_header(path: Path, vocabulary: bool = False) -> Header:
    """Lists of strings, but for a classifier's labels, come back empty unless `vocabulary` is set."""
    header = read_any_header(path, vocabulary)
    if header.metadata.get("general.type") == "adapter":
        raise adapter_error(str(path))
    return header


def read_any_header(path: Path, vocabulary: bool = False) -> Header:
    """A model's or an adapter's."""
    with open_file(path) as file:
        if file.read(4) != b"GGUF":
            raise CheckpointError(f"{path} is not a GGUF file")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Parser(path, data, vocabulary).header()


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap, keep_vocabulary: bool) -> None:
        self._path = path
        self._data = data
        self._keep_vocabulary = keep_vocabulary
        self._position = 4

    def header(self) -> Header:
        version = self._number(_U32)
        if version not in (2, 3):
            raise CheckpointError(f"{self._path}: only little-endian GGUF of version 2 or 3 is supported")
        tensor_count, key_count = self._numbers(_U64, 2)
        metadata = dict(self._entry() for _ in range(key_count))
        tensors = [self._tensor() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._damaged(f"an alignment of {alignment!r}")
        return Header(metadata, tensors, self._position + -self._position % alignment)

    def _tensor(self) -> TensorEntry:
        name = self._string()
        shape = self._numbers(_U64, self._number(_U32))[::-1]
        return TensorEntry(name, shape, self._number(_U32), self._number(_U64))

    def _entry(self) -> tuple[str, Any]:
        key = self._string()
        return key, self._value(keep_strings=self._keep_vocabulary or key.endswith(".output_labels"))

    def _value(self, keep_strings: bool) -> Any:
        kind = self._number(_U32)
        if kind != _ARRAY:
            return self._string() if kind == _STRING else self._number(kind)
        kind = self._number(_U32)
        count = self._number(_U64)
        return self._strings(count, keep_strings) if kind == _STRING else self._numbers(kind, count)

    def _strings(self, count: int, keep: bool) -> list[str]:
        """Runs for every token and merge, so it checks its bounds with as few calls as it can."""
        data = self._data
        position = self._position
        strings = []
        last = min(len(data), _MAX_HEADER_BYTES) - _LENGTH.size
        while count and position <= last:
            start = position + _LENGTH.size
            position = start + _LENGTH.unpack_from(data, position)[0]
            if keep and position <= _MAX_HEADER_BYTES:
                strings.append(data[start:position].decode(errors="replace"))
            count -= 1
        self._move_to(position + count * _LENGTH.size)
        return strings

    def _string(self) -> str:
        (length,) = _LENGTH.unpack(self._take(_LENGTH.size))
        return self._take(length).decode(errors="replace")

    def _number(self, kind: int) -> Any:
        return self._numbers(kind, 1)[0]

    def _numbers(self, kind: int, count: int) -> tuple[Any, ...]:
        if kind not in _NUMBERS:
            raise self._damaged(f"a value of type {kind}")
        data = self._take(count * struct.calcsize(f"<{_NUMBERS[kind]}"))
        return struct.unpack(f"<{count}{_NUMBERS[kind]}", data)

    def _take(self, size: int) -> bytes:
        start = self._position
        self._move_to(start + size)
        return self._data[start : self._position]

    def _move_to(self, position: int) -> None:
        if position > _MAX_HEADER_BYTES:
            raise self._damaged(f"a value of {position - self._position:,} bytes")
        if position > len(self._data):
            raise cut_off(self._path, position)
        self._position = position

    def _damaged(self, what: str) -> CheckpointError:
        return CheckpointError(f"{self._path} has a damaged header: {what}")
