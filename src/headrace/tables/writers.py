"""Writes rows one by one. What a spreadsheet would run, or a terminal would obey, stays text."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any

from headrace.printable import printable
from headrace.tables.records import TableError, cell_text
from headrace.tables.table import Form

Write = Callable[[Mapping[str, Any]], None]

LONGEST_XLSX_CELL = 32_767
MOST_XLSX_ROWS = 1_048_576

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?\d[\d.,]*([eE][+-]?\d+)?%?|-")
_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_LARGEST_EXACT_NUMBER = 10**15  # a spreadsheet rounds longer ones, which are often ids


@contextmanager
def row_writer(file: IO[bytes], form: Form, names: Sequence[str], marked: bool = False) -> Iterator[Write]:
    """A row is its cells by `names`. Excel needs CSV to be `marked` as UTF-8, and many other programs trip on that."""
    if form == "xlsx":
        yield from _workbook(file, names)
    elif form == "jsonl":
        yield from _json_lines(file)
    else:
        yield from _delimited(file, names, "\t" if form == "tsv" else ",", marked)


def check_fits_a_workbook(rows: int, longest_cell: int) -> None:
    if rows >= MOST_XLSX_ROWS:
        raise TableError(f"a sheet holds {MOST_XLSX_ROWS:,} rows, and there are {rows:,}: write CSV instead")
    if longest_cell > LONGEST_XLSX_CELL:
        raise TableError(
            f"a cell holds {LONGEST_XLSX_CELL:,} characters, and one has {longest_cell:,}: write CSV instead"
        )


def _json_lines(file: IO[bytes]) -> Iterator[Write]:
    is_terminal = file.isatty()

    def write(row: Mapping[str, Any]) -> None:
        line = json.dumps(row, ensure_ascii=False, default=cell_text)
        if is_terminal:
            line = "".join(char if char.isprintable() else json.dumps(char).strip('"') for char in line)
        file.write(line.encode(errors="backslashreplace") + b"\n")  # which is JSON's own spelling of half a character

    yield write


def _delimited(file: IO[bytes], names: Sequence[str], delimiter: str, marked: bool) -> Iterator[Write]:
    line = io.StringIO()
    writer = csv.writer(line, delimiter=delimiter)
    is_terminal = file.isatty()

    def write(cells: Sequence[object]) -> None:
        line.seek(0)
        line.truncate()
        texts = map(_inert, cells)
        writer.writerow(map(printable, texts) if is_terminal else texts)
        file.write(line.getvalue().removesuffix("\r\n").encode(errors="replace") + b"\n")

    if marked:
        file.write("\ufeff".encode())
    write(names)
    yield lambda row: write([row.get(name) for name in names])


def _inert(value: object) -> str:
    text = cell_text(value).replace("\0", "")
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _workbook(file: IO[bytes], names: Sequence[str]) -> Iterator[Write]:
    import openpyxl  # late, as it takes a while to import
    from openpyxl.cell import WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    sheet.freeze_panes = "A2"

    def cell(value: object) -> object:
        is_long_number = isinstance(value, int) and abs(value) >= _LARGEST_EXACT_NUMBER
        if not (is_long_number or isinstance(value, str | list | dict)):
            return value
        text = WriteOnlyCell(sheet, _NOT_XML.sub("\ufffd", cell_text(value)))
        text.data_type = "s"
        return text

    sheet.append(list(map(cell, names)))
    yield lambda row: sheet.append([cell(row.get(name)) for name in names])
    book.save(file)
