"""What every kind of file is read into."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, datetime, time
from typing import Any, NamedTuple, Protocol

from headrace.errors import HeadraceError


class TableError(HeadraceError, ValueError):
    """A file cannot be read or written as rows. The message names the place and the cause."""


class NoHeaderError(TableError):
    """No row near the top names a column that is looked for."""


class NotUnicodeError(TableError):
    """The file is in a code page, or is no text."""


class Record(NamedTuple):
    place: str  # such as "line 3"
    row: int  # as a spreadsheet numbers it, where a cell may hold several lines
    value: Any  # the cells by their columns' names, or a line, or any value of JSON


class Records(Protocol):
    """Each loop reads the file again."""

    @property
    def names(self) -> Sequence[str]:
        """Of the columns, if the file has a header."""

    @property
    def notes(self) -> Sequence[str]:
        """What the last loop skipped."""

    def __iter__(self) -> Iterator[Record]: ...


def plain_key(name: str) -> str:
    """So that "Max Tokens" and "max_tokens" are one."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def plain_keys(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {plain_key(name): value for name, value in fields.items()}


def cell_text(value: object) -> str:
    """As a spreadsheet would show it."""
    match value:
        case None:
            return ""
        case str():
            return value
        case float() if value != value:  # how pandas writes an empty cell
            return ""
        case float() if value.is_integer() and abs(value) < 2**53:
            return str(int(value))
        case datetime() if value.time() == time():
            return date.isoformat(value)
        case bool() | list() | dict():
            return json.dumps(value, ensure_ascii=False)
    return str(value)
