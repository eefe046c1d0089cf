"""Files with no header: plain lines, and JSON."""

import json
import re
from collections.abc import Iterator, Sequence

from headrace.tables.records import Record, TableError
from headrace.tables.text import TextFile

_NEXT_VALUE = re.compile(r"\S")


class Lines:
    names: Sequence[str] = ()
    notes: Sequence[str] = ()

    def __init__(self, text: TextFile) -> None:
        self._text = text

    def __iter__(self) -> Iterator[Record]:
        for number, line in enumerate(self._text.lines(), 1):
            if line.strip():
                yield Record(f"line {number}", number, line.strip())


class JsonValues(Lines):
    """One list, or any number of values one after another. Only those with a line each are read in flat memory."""

    def __iter__(self) -> Iterator[Record]:
        lines = self._text.lines()
        if self._text.first_line.lstrip().startswith("["):
            yield from _values("".join(lines), 1)
            return
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                value = json.loads(line)
            except (ValueError, RecursionError):
                yield from _values(line + "".join(lines), number)
            else:
                yield Record(f"line {number}", number, value)


def _values(text: str, first_line: int) -> Iterator[Record]:
    decoder = json.JSONDecoder()
    line = first_line
    start = 0
    end = 0
    while found := _NEXT_VALUE.search(text, end):
        is_first = end == 0
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            line = first_line + error.lineno - 1
            raise TableError(f"line {line}: not JSON at column {error.colno}: {error.msg}") from None
        except RecursionError:
            raise TableError(f"line {line}: it is nested too deeply") from None
        except ValueError as error:
            raise TableError(f"line {line}: {error}") from None
        if isinstance(value, list) and is_first and not _NEXT_VALUE.search(text, end):
            yield from (Record(f"entry {number}", number, entry) for number, entry in enumerate(value, 1))
        else:
            yield Record(f"line {line}", line, value)
