"""Reads and checks a whole batch file, and puts its requests in an order in which prefixes are computed once."""

import hashlib
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from headrace.errors import ConfigError, InvalidRequestError
from headrace.tables.records import TableError
from headrace.tables.text import TextFile
from headrace.text.bounded_json import load_json
from headrace.text_files import UnreadableFileError

# In the order in which a prompt has them.
_PROMPT_FIELDS = ("tools", "instructions", "questions", "messages", "prompt", "query", "queries", "text_1", "input")
_BLOCK_BYTES = 64


class Line(msgspec.Struct):
    custom_id: str
    url: str
    body: dict[str, Any]
    method: str = "POST"


class _Place(NamedTuple):
    order: bytes
    offset: int
    size: int


class Lines:
    """They wait in a temporary file, so memory holds only a sixteenth of their prompts' size."""

    def __init__(self, path: Path) -> None:
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._places: list[_Place] = []
        digest = hashlib.sha256()
        for text, line in _read(path):
            digest.update(text + b"\n")
            self._places.append(_Place(_order(line), self._spool.tell(), len(text)))
            self._spool.write(text)
        if not self._places:
            raise ConfigError(f"{path} holds no requests")
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Line:
        place = self._places[index]
        self._spool.seek(place.offset)
        return _parse(self._spool.read(place.size))

    def in_working_order(self) -> list[int]:
        return sorted(range(len(self)), key=lambda index: self._places[index].order)

    def close(self) -> None:
        self._spool.close()


def _read(path: Path) -> Iterator[tuple[bytes, Line]]:
    try:
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path} must be a plain file, since it is read more than once")
        for number, text in enumerate(TextFile(path).lines(), 1):
            data = text.strip().encode()
            if not data:
                continue
            try:
                yield data, _parse(data)
            except (InvalidRequestError, msgspec.ValidationError) as error:
                raise ConfigError(f"{path}, line {number}: {error}") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except TableError as error:
        raise ConfigError(f"{path}: {error}") from None
    except UnreadableFileError as error:
        raise ConfigError(str(error)) from None


def _parse(data: bytes) -> Line:
    if data.startswith(b"["):
        raise InvalidRequestError("this is a JSON array, but a batch has one object on each line")
    line = msgspec.convert(load_json(data, "the line"), Line)
    if line.method.upper() != "POST":
        raise InvalidRequestError(f"method must be POST, not {line.method[:20]!r}")
    return line


def _order(line: Line) -> bytes:
    """A checksum for each block of the prompt. Sorted by this, prompts that begin alike are neighbours."""
    body = line.body
    model = ascii([body.get("model"), body.get("cache_salt")]).encode()
    prompt = ascii([body[field] for field in _PROMPT_FIELDS if field in body]).encode()
    blocks = [model, *(prompt[start : start + _BLOCK_BYTES] for start in range(0, len(prompt), _BLOCK_BYTES))]
    return b"".join(zlib.crc32(block).to_bytes(4, "big") for block in blocks)
