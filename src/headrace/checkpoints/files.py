"""Opens the files of a checkpoint, turning each way that can fail into one line that names the file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from headrace.errors import CheckpointError
from headrace.text_files import decode_text

T = TypeVar("T")

_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def open_file(path: Path) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as file:
            if file.peek(len(_LFS_POINTER)).startswith(_LFS_POINTER):
                raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
            yield file
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from None


def read_text(path: Path) -> str:
    with open_file(path) as file:
        data = file.read()
    try:
        return decode_text(data)
    except UnicodeDecodeError:
        raise CheckpointError(f"{path} is not UTF-8 text") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))  # unlike msgspec, takes the NaN and Infinity that Python writes
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def validate(content: object, kind: type[T], source: Path) -> T:
    """Checks `content`, which came from the file `source`, against a type."""
    try:
        return msgspec.convert(content, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise CheckpointError(f"{source} has a setting that is wrong or not supported: {error}") from None


def cut_off(path: Path, needed: int) -> CheckpointError:
    return CheckpointError(
        f"{path} is cut off: it has {path.stat().st_size:,} bytes and needs at least {needed:,}; download it again"
    )
