"""From a file's text to its records, each with the place where it stands."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from headrace.bench.job import BenchError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 30


class Record(NamedTuple):
    place: str  # such as "line 3"
    value: Any  # a prompt, or an object


def plain_key(name: str) -> str:
    """So that "Max Tokens" and "max_tokens" are one."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def plain_keys(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {plain_key(name): value for name, value in fields.items()}


def from_lines(text: str) -> Iterator[Record]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield Record(f"line {number}", line)


def from_json(text: str) -> Iterator[Record]:
    """One list, or any number of values one after another, as in JSONL."""
    decode, next_value = json.JSONDecoder().raw_decode, re.compile(r"\S").search
    end, line, counted = 0, 1, 0
    while found := next_value(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, end = decode(text, found.start())
        except json.JSONDecodeError as error:
            raise BenchError(f"line {error.lineno}: not JSON at column {error.colno}: {error.msg}") from None
        except (RecursionError, ValueError) as error:
            raise BenchError(f"line {line}: {error}") from None
        if isinstance(value, list) and not (text[: found.start()].strip() or next_value(text, end)):
            yield from (Record(f"entry {number}", entry) for number, entry in enumerate(value, 1))
        else:
            yield Record(f"line {line}", value)


def from_table(text: str, columns: Collection[str]) -> Iterator[Record]:
    """The header is the first row that names one of `columns`; what stands above it is a title."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    headers = [header for delimiter in _DELIMITERS if (header := _find_header(text, delimiter, columns))]
    if not headers:
        first = text.strip().partition("\n")[0][:80]
        raise BenchError(
            f"line 1: no header has a column called {' or '.join(columns)} (the file begins {first!r}); "
            "name the column with --dataset-column, or read each line as a prompt with --dataset-name text"
        )
    # A lone column does not show the delimiter, so take one that would not have split its rows.
    header = max(headers, key=lambda each: (len(each.names), -each.end, each.delimiter not in text))
    body = text.split("\n", header.end)[header.end :]
    for line, cells in _rows("".join(body), header.delimiter, header.end):
        if not any(map(str.strip, cells)) or list(map(plain_key, cells)) == header.names:
            continue
        if any(map(str.strip, cells[len(header.names) :])):
            raise BenchError(
                f"line {line}: {len(cells)} cells under a header of {len(header.names)}; "
                f"put quotes around a cell that holds {header.delimiter!r}"
            )
        yield Record(f"line {line}", dict(zip(header.names, cells + [""] * len(header.names), strict=False)))


class _Header(NamedTuple):
    delimiter: str
    names: list[str]
    end: int  # its last line


def _find_header(text: str, delimiter: str, columns: Collection[str]) -> _Header | None:
    for number, line in enumerate(text.split("\n", _HEADER_WITHIN_ROWS)[:_HEADER_WITHIN_ROWS], 1):
        names = list(map(plain_key, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))
        if any(name in columns for name in names):
            return _Header(delimiter, names, number)
    return None


def _rows(text: str, delimiter: str, lines_before: int) -> Iterator[tuple[int, list[str]]]:
    """Each row with the number of its first line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = lines_before + 1
    try:
        for cells in reader:
            yield line, cells
            line = lines_before + reader.line_num + 1
    except csv.Error as error:
        raise BenchError(f"line {line}: a quoted cell does not end where it should ({error})") from None
