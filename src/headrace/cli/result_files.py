"""The files that a run writes. None takes the place of another file unless that was asked for."""

import logging
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import combinations, count
from pathlib import Path
from typing import IO

from headrace.errors import ConfigError

logger = logging.getLogger(__name__)

_MODEL_FILES = ("*config*.json", "*token*", "vocab*", "tekken*", "merges.txt", "*.jinja", "*.safetensors*", "*.gguf")


def check_outputs(outputs: Mapping[str, Path], inputs: Mapping[str, Path], may_exist: Collection[str]) -> None:
    """Before the run, so that its results are not lost to a mistyped path. Paths are named by their flags."""
    for flag, path in outputs.items():
        with naming(path):
            if path.is_dir():
                raise ConfigError(f"cannot write {path}: it is a folder")
            for source_flag, source in inputs.items():
                if _is_within(path, source):
                    raise ConfigError(f"{flag}: {path} is what {source_flag} reads, and an input is never overwritten")
            if _holds_data(path) and flag not in may_exist:
                raise ConfigError(f"{flag}: {path} exists; name another file, or add --overwrite")
    for (flag, path), (other_flag, other) in combinations(outputs.items(), 2):
        if _is_same(path, other) and not _is_stream(path):
            raise ConfigError(f"{flag} and {other_flag} both name {path}")


def prepare_folder(path: Path) -> None:
    with naming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ConfigError(f"cannot write {path}: it is not writable")


@contextmanager
def writing(path: Path, overwrite: bool) -> Iterator[IO[bytes]]:
    """The file appears only once it is whole, and an old one stays until then.

    Without `overwrite`, a name that has been taken since it was checked gets a number after it.
    """
    with naming(path):
        if _is_stream(path):
            with path.open("wb") as file:
                yield file
        else:
            replaces = overwrite and path.is_file()
            with tempfile.TemporaryDirectory(dir=path.resolve().parent if replaces else path.parent) as folder:
                draft = Path(folder, "draft")
                with draft.open("wb") as file:
                    yield file
                path = path if replaces else _claim(path)
                shutil.copymode(path, draft)
                draft.replace(path.resolve())
    logger.info("Wrote %s", path)


def write(path: Path, text: str, overwrite: bool) -> None:
    with writing(path, overwrite) as file:
        file.write(text.encode())


def append(path: Path, text: str) -> None:
    """On a line of its own."""
    with naming(path):
        has_lines = path.is_file() and path.stat().st_size > 0
        with path.open("a", encoding="utf-8") as file:
            file.write(f"\n{text}" if has_lines else text)
    logger.info("Added to %s", path)


def _claim(path: Path) -> Path:
    candidate = path
    for number in count(2):
        try:
            candidate.touch(exist_ok=False)
            break
        except FileExistsError:
            candidate = path.with_stem(f"{path.stem}-{number}")
    return candidate


def _holds_data(path: Path) -> bool:
    return os.path.lexists(path) and not _is_stream(path)


def _is_stream(path: Path) -> bool:
    """Such as /dev/null, or /dev/stdout on a terminal or a pipe."""
    return path.is_char_device() or path.is_fifo()


def _is_same(path: Path, other: Path) -> bool:
    """Through links of both kinds, also where neither exists yet."""
    if os.path.realpath(path) == os.path.realpath(other):
        return True
    return path.exists() and other.exists() and path.samefile(other)


def _is_within(path: Path, source: Path) -> bool:
    """A model's folder is an input by the files that a model has, not by results that were saved beside them."""
    if not source.is_dir():
        return source.exists() and _is_same(path, source)
    return any(_is_same(path, file) for pattern in _MODEL_FILES for file in source.glob(pattern))


@contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
