"""From a file's text to its records, each with the place where it stands."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from headrace.bench.job import BenchError

_NEXT_VALUE = re.compile(r"\S")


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
            yield Record(f"line {number}", line.strip())


def from_json(text: str) -> Iterator[Record]:
    """One list, or any number of values one after another, as in JSONL."""
    decoder = json.JSONDecoder()
    line = 1
    start = 0
    end = 0
    while found := _NEXT_VALUE.search(text, end):
        is_first = end == 0
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise BenchError(f"line {error.lineno}: not JSON at column {error.colno}: {error.msg}") from None
        except RecursionError:
            raise BenchError(f"line {line}: it is nested too deeply") from None
        except ValueError as error:
            raise BenchError(f"line {line}: {error}") from None
        if isinstance(value, list) and is_first and not _NEXT_VALUE.search(text, end):
            yield from (Record(f"entry {number}", entry) for number, entry in enumerate(value, 1))
        else:
            yield Record(f"line {line}", value)
