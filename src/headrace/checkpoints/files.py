"""Opens the files of a checkpoint, turning each way that can fail into one line that names the file."""

import json
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from io import BufferedReader, TextIOWrapper
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from headrace.errors import CheckpointError

T = TypeVar("T")

_LFS_POINTER = b"version https://git-lfs"
_MAX_DEPTH = 64


class CutOffError(CheckpointError):
    """A file ends too early."""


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
        encoding = json.detect_encoding(file.peek(4))  # UTF-8, unless a byte order mark says otherwise
        try:
            with TextIOWrapper(file, encoding) as text:
                return text.read()
        except UnicodeError:
            raise CheckpointError(f"{path} is not UTF-8 text") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))  # unlike msgspec, takes the NaN and Infinity that Python writes
    except RecursionError:
        raise _too_deep(path) from None
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    if _depth(content) > _MAX_DEPTH:
        raise _too_deep(path)
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def validate(content: object, kind: type[T], source: Path) -> T:
    """Checks `content`, which came from the file `source`, against a type."""
    try:
        return msgspec.convert(content, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise CheckpointError(f"{source} has a setting that is wrong or not supported: {error}") from None


def refuse_settings(settings: Mapping[str, Any], neutral: Mapping[str, tuple[object, ...]], source: Path) -> None:
    """Refuses each key of `neutral` that `settings` has, unless it is null or has one of the values listed for it."""
    for key, harmless in neutral.items():
        value = settings.get(key)
        if value is not None and value not in harmless:
            raise CheckpointError(f"{source}: `{key}` is {reprlib.repr(value)}, which is not supported")


def unsupported_architecture(source: Path, name: object, supported: Iterable[str]) -> CheckpointError:
    return CheckpointError(f"{source}: architecture {name!r} is not supported (only {', '.join(sorted(supported))})")


def cut_off(path: Path, needed: int) -> CutOffError:
    return CutOffError(
        f"{path} is cut off: it has {path.stat().st_size:,} bytes and needs at least {needed:,}; download it again"
    )


def _depth(content: object) -> int:
    depth = 0
    level = [content]
    while level:
        depth += 1
        inner: list[object] = []
        for value in level:
            if isinstance(value, dict):
                inner.extend(value.values())
            elif isinstance(value, list):
                inner.extend(value)
        level = inner
    return depth


def _too_deep(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} is nested more than {_MAX_DEPTH} deep")
