"""Examples, labels and messages, from the files that hold them."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from headrace.errors import ConfigError
from headrace.learning.columns import LABEL, TEXT
from headrace.learning.examples import Example, Examples, gather
from headrace.tables.records import NoHeaderError, NotUnicodeError, Record, TableError, cell_text, plain_key
from headrace.tables.table import Table

logger = logging.getLogger(__name__)

_DESCRIBED = re.compile(r"(.+?)\s*(?:=|:\s|\uff1a)\s*(.*)", re.DOTALL)
_COMMA = re.compile(r"([,\uff0c\u3001])")


@dataclass
class Reading:
    """How to read some files. A column that the user names has to be in at least one of them."""

    text_columns: Sequence[str] = ()
    label_columns: Sequence[str] = ()
    encoding: str | None = None
    seen: dict[str, str] = field(default_factory=dict)  # the columns of the files so far, by plain key

    def check_named(self) -> None:
        for role, named in ((TEXT, self.text_columns), (LABEL, self.label_columns)):
            for name in named:
                if plain_key(name) not in self.seen:
                    listed = ", ".join(map(repr, self.seen.values()))[:300]
                    raise ConfigError(f"{role.flag}: no column is called {name!r} (there are {listed})")


class Message(NamedTuple):
    row: int
    text: str
    label: str  # "" if it has none
    fields: dict[str, Any]


class TextTable:
    """Rows that hold a text and perhaps a label. Making one reads all of the file, so its errors come first."""

    def __init__(self, name: str | Path, reading: Reading, header_keys: Sequence[str] = ()) -> None:
        """Its header is known by one of `header_keys`, or else by any name for a text or a label."""
        columns = dict.fromkeys(header_keys or [*TEXT.keys(reading.text_columns), *LABEL.keys(reading.label_columns)])
        try:
            self.table = Table(name, columns, code_page=reading.encoding)
        except NoHeaderError as error:
            raise TableError(f"{error}; add a header, or name its columns with {TEXT.flag} and {LABEL.flag}") from None
        except NotUnicodeError as error:
            raise TableError(f"{error}; or name its code page with --encoding, such as gbk or cp1252") from None
        self.count = 0
        self.longest_cell = 0
        self._keys: dict[str, str] = {}  # the plain key of each name
        self._nested: dict[str, str] = {}  # where a column first holds a list or an object
        for record in self.table:
            self._survey(record)
        header = self.table.names
        self.names = [name for name in header if name in self._keys or not self.count] or list(self._keys)
        for note in self.table.notes:
            logger.warning(note)
        reading.seen |= {plain_key(name): name for name in self.names}

    def messages(self, text_key: str | None, label_key: str | None) -> Iterator[Message]:
        for record in self.table:
            fields = self._fields(record)
            by_key = {self._keys.get(name, ""): value for name, value in fields.items()}
            text = _text(by_key.get(text_key)) if text_key else ""
            label = _text(by_key.get(label_key)) if label_key else ""
            yield Message(record.row, text, label, fields)

    def text_key(self, reading: Reading) -> str:
        """A column that the user names for the labels holds no texts, and the other way round."""
        with self.table.naming():
            key = TEXT.choose(self._names_but(reading.label_columns), reading.text_columns)
            if key is None:
                raise TEXT.missing(self.names)
        return key

    def label_key(self, reading: Reading) -> str | None:
        with self.table.naming():
            return LABEL.choose(self._names_but(reading.text_columns), reading.label_columns)

    def check_single(self, *keys: str | None) -> None:
        """JSON can put a list or an object where one text or one label belongs."""
        for name, place in self._nested.items():
            if self._keys[name] in keys:
                raise TableError(f"{self.table.name}, {place}: {name!r} must be one text, not a list or an object")

    def _names_but(self, taken: Sequence[str]) -> list[str]:
        return [name for name in self.names if plain_key(name) not in map(plain_key, taken)]

    def _survey(self, record: Record) -> None:
        self.count += 1
        for name, value in self._fields(record).items():
            if name not in self._keys:
                self._keys[name] = plain_key(name)
            if isinstance(value, list | dict):
                self._nested.setdefault(name, record.place)
            self.longest_cell = max(self.longest_cell, len(cell_text(value)))

    def _fields(self, record: Record) -> dict[str, Any]:
        if isinstance(record.value, str):
            return {"text": record.value}
        if not isinstance(record.value, dict):
            raise TableError(f"{self.table.name}, {record.place}: expected an object or a string")
        return record.value


def read_examples(name: str | Path, reading: Reading, described: Mapping[str, str]) -> Examples:
    """A file whose only column holds labels gives just those."""
    table = TextTable(name, reading)
    label_key = table.label_key(reading)
    if label_key is None:
        with table.table.naming():
            raise LABEL.missing(table.names)
    if len(table.names) == 1:
        labels = {message.label: "" for message in table.messages(None, label_key) if message.label}
        return gather([], {**labels, **described}, table.table.name)
    text_key = table.text_key(reading)
    table.check_single(text_key, label_key)
    rows = (Example(row, text, label) for row, text, label, _ in table.messages(text_key, label_key))
    return gather(rows, described, table.table.name)


def read_labels(name: str | Path, reading: Reading) -> dict[str, str]:
    """From a table of labels and descriptions, or from a label on each line."""
    table = TextTable(name, reading, [*LABEL.keys(reading.label_columns), "name"])  # "question" may be a label
    if table.table.form == "text":
        return described_labels([message.text for message in table.messages("text", None)])
    keys = list(map(plain_key, table.names))
    label_key = table.label_key(reading) or ("name" if "name" in keys else None)
    if len(keys) == 1:
        label_key = keys[0]
    if label_key is None:
        with table.table.naming():
            raise LABEL.missing(table.names)
    text_key = table.text_key(reading) if len(keys) > 1 else None
    table.check_single(text_key, label_key)
    return {message.label: message.text for message in table.messages(text_key, label_key) if message.label}


def split_labels(text: str) -> list[str]:
    """A list that is divided by lines or semicolons, or else by commas.

    If its first label has a description, a comma divides only before the next that has one.
    """
    entries = re.split(r"[\n;\uff1b]", text)
    if len(entries) > 1:
        return entries
    first, *rest = _COMMA.split(text)
    entries = [first]
    for comma, piece in zip(rest[::2], rest[1::2], strict=True):
        if _DESCRIBED.fullmatch(first) and not _DESCRIBED.fullmatch(piece):
            entries[-1] += comma + piece
        else:
            entries.append(piece)
    return entries


def described_labels(entries: Sequence[str]) -> dict[str, str]:
    """Each is a name, `name: description` or `name=description`."""
    labels = {}
    for entry in filter(None, map(str.strip, entries)):
        described = _DESCRIBED.fullmatch(entry)
        name, description = described.groups() if described else (entry, "")
        labels[name] = description
    return labels


def _text(value: object) -> str:
    return cell_text(value).strip().encode(errors="replace").decode()  # JSON can spell half a character
