"""CSV and its kin, divided by commas, semicolons, tabs or bars."""

import csv
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Any

from headrace.tables.grid import Grid, Row, find_header, no_header
from headrace.tables.records import NoHeaderError, TableError
from headrace.tables.text import TextFile

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\uffff"  # no character, so that a lone column is never split
_HEADER_WITHIN_LINES = 100
_LONGEST_CELL = 2**31 - 1


class Delimited(Grid):
    def __init__(self, text: TextFile, columns: Collection[str]) -> None:
        csv.field_size_limit(_LONGEST_CELL)
        self._text = text
        self._top = list(islice(text.lines(), _HEADER_WITHIN_LINES))
        found = {each: find_header(_rows(_reader(self._top, each)), columns) for each in _DELIMITERS}
        headers = {delimiter: header for delimiter, header in found.items() if header}
        if not headers:
            raise NoHeaderError(f"line 1: {no_header(text.first_line.strip(), columns)}")
        delimiter = max(headers, key=lambda each: (len(headers[each].row.cells), -headers[each].row.number))
        header = headers[delimiter]
        super().__init__(header, columns)
        self.has_title = bool(header.titles)

        above = _reader(self._top, delimiter)
        deque(islice(above, header.row.number), maxlen=0)
        self._lines_above: int = above.line_num
        self._delimiter = delimiter if len(header.row.cells) > 1 else _NO_DELIMITER
        self._is_quoted = True
        if self._delimiter in ("\t", _NO_DELIMITER):
            self._is_quoted = self._has_sound_quotes()

    def body(self) -> Iterator[Row]:
        width = len(self._header.row.cells)
        for row in self._rows_below():
            if any(row.cells[width:]):
                raise TableError(
                    f"{row.place}: {len(row.cells)} cells under a header of {width}; "
                    f"put quotes around a cell that holds {self._delimiter!r}"
                )
            yield row

    def _rows_below(self) -> Iterator[Row]:
        lines = islice(self._text.lines(), self._lines_above, None)
        quoting = csv.QUOTE_MINIMAL if self._is_quoted else csv.QUOTE_NONE
        reader = _reader(lines, self._delimiter, strict=True, quoting=quoting)
        return _rows(reader, self._lines_above, self._header.row.number)

    def _has_sound_quotes(self) -> bool:
        """Many programs write such files without quoting, and then a text may just begin with a quote."""
        try:
            deque(self._rows_below(), maxlen=0)
        except TableError:
            return False
        return True


def _reader(lines: Iterable[str], delimiter: str, **options: Any) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, **options)


def _rows(reader: Any, lines_above: int = 0, rows_above: int = 0) -> Iterator[Row]:
    line = lines_above + 1
    try:
        for number, cells in enumerate(reader, rows_above + 1):
            yield Row(f"line {line}", number, [cell.strip() for cell in cells])
            line = lines_above + reader.line_num + 1
    except csv.Error as error:
        raise TableError(f"line {line}: a quoted cell does not end where it should ({error})") from None
