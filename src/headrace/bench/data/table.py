"""From a table, as a spreadsheet saves it, to its records."""

import csv
import io
import logging
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from headrace.bench.data.records import Record, plain_key
from headrace.bench.job import BenchError

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 30
_TOTAL = re.compile(
    r"((grand|sub)[ -]?)?(totals?|sum|average|mean|count)"
    r"|summe|gesamt(summe|ergebnis)?|totale|totaal|合计|总计|合計|итого",
    re.IGNORECASE,
)


class _Header(NamedTuple):
    delimiter: str
    names: list[str]
    end: int  # its last line


def from_table(text: str, columns: Collection[str]) -> list[Record]:
    """The header is the first row that names one of `columns`; what stands above it is a title."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    header = _choose_header(text, columns)
    body = "".join(text.split("\n", header.end)[header.end :])
    rows = []
    for line, cells in _rows(body, header):
        if any(cells[len(header.names) :]):
            raise BenchError(
                f"line {line}: {len(cells)} cells under a header of {len(header.names)}; "
                f"put quotes around a cell that holds {header.delimiter!r}"
            )
        is_header_again = list(map(plain_key, cells)) == header.names
        if any(cells) and not is_header_again:
            rows.append((line, cells + [""] * (len(header.names) - len(cells))))
    while len(rows) > 1 and _is_total(rows[-1][1]):
        line, _ = rows.pop()
        logger.warning("Line %d is a spreadsheet's total, not a prompt: it is skipped.", line)
    return [Record(f"line {line}", dict(zip(header.names, cells, strict=False))) for line, cells in rows]


def _choose_header(text: str, columns: Collection[str]) -> _Header:
    headers = list(filter(None, (_find_header(text, delimiter, columns) for delimiter in _DELIMITERS)))
    if not headers:
        first = text.strip().partition("\n")[0][:80]
        raise BenchError(
            f"line 1: no header has a column called {' or '.join(columns)} (the file begins {first!r}); "
            "name the column with --dataset-column, or read each line as a prompt with --dataset-name text"
        )
    # A lone column does not show the delimiter, so take one that would not have split its rows.
    header = max(headers, key=lambda each: (len(each.names), -each.end, each.delimiter not in text))
    for name in columns:
        if header.names.count(name) > 1:
            raise BenchError(f"line {header.end}: two columns are called {name}; rename the one that is not the prompt")
    return header


def _find_header(text: str, delimiter: str, columns: Collection[str]) -> _Header | None:
    for number, line in enumerate(text.split("\n", _HEADER_WITHIN_ROWS)[:_HEADER_WITHIN_ROWS], 1):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        names = list(map(plain_key, cells))
        if any(name in columns for name in names):
            return _Header(delimiter, names, number)
    return None


def _rows(body: str, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Each row with the number of its first line."""
    reader = csv.reader(io.StringIO(body), delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.end + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = header.end + reader.line_num + 1
    except csv.Error as error:
        raise BenchError(f"line {line}: a quoted cell does not end where it should ({error})") from None


def _is_total(cells: list[str]) -> bool:
    """A label such as "Total", beside cells that are empty or hold numbers or formulas."""
    words = [cell for cell in cells if cell and not re.fullmatch(r"=.*|[\d\W]+([eE][+-]?\d+)?", cell)]
    return len(cells) > 1 and len(words) == 1 and _TOTAL.fullmatch(words[0].rstrip(": ")) is not None
