"""Opens a file of rows, of whatever kind."""

import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from headrace.printable import printable
from headrace.tables.delimited import Delimited
from headrace.tables.grid import is_prose
from headrace.tables.lines import JsonValues, Lines
from headrace.tables.records import NoHeaderError, Record, Records, TableError
from headrace.tables.text import TextFile
from headrace.text_files import at_home

Form = Literal["csv", "tsv", "xlsx", "jsonl", "text"]

FORMS_BY_SUFFIX: dict[str, Form] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".xlsx": "xlsx",
    ".json": "jsonl",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}

_ZIP = b"PK\x03\x04"
_JSON_START = re.compile(r'\s*(\{\s*("|$)|\[\s*([{"]|$))')  # and not a prompt such as "[INST] ..."
_WITH_SHEET = re.compile(r"(.*\.xls[xm])#(.+)", re.IGNORECASE)


class Table:
    """Each loop reads the file again. Errors name the file."""

    def __init__(
        self, name: str | Path, columns: Collection[str], form: Form | None = None, code_page: str | None = None
    ) -> None:
        """`name` is a path, `BOOK.xlsx#SHEET` or `-`. A header is known by one of `columns`, which are plain keys.

        Without a `form` it goes by the file's suffix, or else by its first line.
        """
        self.name = "standard input" if str(name) == "-" else str(name)
        self.path, sheet = locate(name)
        self.is_plain_utf8 = False  # with no byte order mark
        self.form: Form = form or FORMS_BY_SUFFIX.get(self.path.suffix.lower(), "text")
        with self.naming():
            self._records = self._open(self._rereadable(), sheet, columns, form is None, code_page)

    @property
    def names(self) -> list[str]:
        """Of the columns, if the file has a header."""
        return list(self._records.names)

    @property
    def notes(self) -> list[str]:
        """What the last loop skipped."""
        return [printable(f"{self.name}: {note}") for note in self._records.notes]

    def __iter__(self) -> Iterator[Record]:
        with self.naming():
            yield from self._records

    @contextmanager
    def naming(self) -> Iterator[None]:
        """An error in the block is about this file."""
        try:
            yield
        except OSError as error:
            raise TableError(printable(f"cannot read {self.name}: {error.strerror}")) from None
        except TableError as error:
            raise type(error)(printable(f"{self.name}, {error}")) from None

    def _rereadable(self) -> Path:
        """A pipe can be read only once, so it is copied."""
        if self.path.is_file() and self.name != "standard input":
            return self.path
        source = os.fdopen(os.dup(0), "rb") if self.name == "standard input" else self.path.open("rb")
        with source:
            self._copy = tempfile.NamedTemporaryFile()  # noqa: SIM115 (it lasts as long as the table)
            shutil.copyfileobj(source, self._copy)
        self._copy.flush()
        return Path(self._copy.name)

    def _open(
        self, path: Path, sheet: str | None, columns: Collection[str], may_guess: bool, code_page: str | None
    ) -> Records:
        with path.open("rb") as file:
            is_workbook = file.read(len(_ZIP)) == _ZIP
        if is_workbook:
            from headrace.tables.workbook import Sheet  # late, as its library takes a while to import

            self.form = "xlsx"
            return Sheet(path, columns, sheet)

        text = TextFile(path, code_page)
        self.is_plain_utf8 = text.encoding == "utf-8"
        if not text.first_line:
            raise TableError("line 1: the file is empty")
        if self.form == "text" and may_guess:
            return self._guess(text, columns)
        if self.form == "text":
            return Lines(text)
        return JsonValues(text) if self.form == "jsonl" else Delimited(text, columns)

    def _guess(self, text: TextFile, columns: Collection[str]) -> Records:
        if _JSON_START.match(text.first_line):
            self.form = "jsonl"
            return JsonValues(text)
        with suppress(NoHeaderError):
            table = Delimited(text, columns)
            # A line of text may happen to read like a header.
            if not table.has_title and not any(map(is_prose, table.names)):
                table.has_doubtful_header |= len(table.names) == 1
                self.form = "csv"
                return table
        return Lines(text)


def locate(name: str | Path) -> tuple[Path, str | None]:
    """The file, and the sheet if the name ends in one."""
    with_sheet = _WITH_SHEET.fullmatch(str(name))
    if with_sheet and not os.path.lexists(at_home(name)):
        return at_home(with_sheet[1]), with_sheet[2]
    return at_home(name), None
