"""A sheet of an XLSX workbook."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl

from headrace.tables.grid import Grid, Row, find_header, no_header
from headrace.tables.records import TableError


class Sheet(Grid):
    def __init__(self, path: Path, columns: Collection[str], title: str | None) -> None:
        """Without a `title`, it is the one sheet whose header names one of `columns`."""
        self._path = path
        with _opened(path) as book:
            sheets = _candidates(book, title)
            found = {sheet.title: find_header(_rows(sheet), columns) for sheet in sheets}
            headers = {name: header for name, header in found.items() if header}
            if not headers:
                first = next((row.filled for sheet in sheets for row in _rows(sheet) if row.filled), [])
                raise no_header(", ".join(first), columns)
        if len(headers) > 1:
            titles = ", ".join(map(repr, headers))
            raise TableError(f"the sheets {titles} could each be meant: write #SHEET after the file's name")
        ((self._title, header),) = headers.items()
        super().__init__(header, columns)

    def body(self) -> Iterator[Row]:
        """A formula that no spreadsheet has computed has no value, and stands for itself."""
        with _opened(self._path) as values, _opened(self._path, data_only=False) as formulas:
            pairs = zip(_cells(values[self._title]), _cells(formulas[self._title]), strict=True)
            for number, (computed, written) in islice(enumerate(pairs, 1), self._header.row.number, None):
                yield _row(number, map(_value, computed, written))


@contextmanager
def _opened(path: Path, data_only: bool = True) -> Iterator[Any]:
    warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions, which do not matter here
    with path.open("rb") as file:  # given a name, the library would go by its suffix
        try:
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=data_only)) as book:
                yield book
        except TableError:
            raise
        except Exception as error:  # the library lets through whatever its ZIP and XML readers raise
            raise TableError(f"it is not a workbook that can be read ({error}): save it as XLSX or CSV") from None


def _candidates(book: Any, title: str | None) -> list[Any]:
    if title is None:
        return [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    named = [sheet for sheet in book.worksheets if sheet.title.casefold() == title.casefold()]
    if not named:
        raise TableError(f"no sheet is called {title!r} (there are {', '.join(book.sheetnames)})")
    return named


def _cells(sheet: Any) -> Iterator[Sequence[Any]]:
    sheet.reset_dimensions()  # some programs state a wrong size, and rows beyond it would be lost
    yield from sheet.iter_rows()


def _rows(sheet: Any) -> Iterator[Row]:
    for number, cells in enumerate(_cells(sheet), 1):
        yield _row(number, (cell.value for cell in cells))


def _value(computed: Any, written: Any) -> object:
    gave_empty_text = computed.data_type == "str"
    if computed.value is None and isinstance(written.value, str) and not gave_empty_text:
        return written.value
    return computed.value


def _row(number: int, values: Iterable[object]) -> Row:
    return Row(f"row {number}", number, list(map(_cleaned, values)))


def _cleaned(value: object) -> object:
    if isinstance(value, str):
        return value.replace("_x000D_", "").strip()  # how Excel spells a carriage return
    return "" if value is None else value
