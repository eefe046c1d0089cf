"""From a file to prompts: ShareGPT, JSONL, CSV or plain text."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from headrace.bench.data.layouts import PROMPT_KEYS, Row, read_row
from headrace.bench.data.records import Record, from_json, from_lines, plain_key
from headrace.bench.data.table import from_table
from headrace.bench.data.text import read_text
from headrace.bench.job import BenchError
from headrace.bench.printable import printable

logger = logging.getLogger(__name__)

_FORMATS = {".json": "jsonl", ".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "csv"}
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[{"])')  # and not a prompt such as "[INST] ..."
_FENCED = re.compile(r"```\w*(\n.*\n)```\s*", re.DOTALL)  # as copied from a chat or a ticket


def read_rows(path: Path, form: str = "custom", column: str | None = None) -> list[Row]:
    """`form` is jsonl, sharegpt, csv or text; custom goes by the file's name, or else by its first characters."""
    text = read_text(path)
    if not text.strip():
        raise BenchError(f"{path} is empty")
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1]
    if form == "custom":
        form = _FORMATS.get(path.suffix.lower()) or ("jsonl" if _JSON_START.match(text) else "text")
    column = column and plain_key(column)
    try:
        records = _records(text, form, column)
        rows = [_row(record, column) for record in records]
    except BenchError as error:
        raise BenchError(printable(f"{path}, {error}")) from None
    _note_lost_differences(records, rows)
    return rows


def _records(text: str, form: str, column: str | None) -> list[Record]:
    if form == "csv":
        return from_table(text, (column,) if column else PROMPT_KEYS)
    return list(from_lines(text) if form == "text" else from_json(text))


def _row(record: Record, column: str | None) -> Row:
    try:
        return read_row(record.value, column)
    except BenchError as error:
        raise BenchError(f"{record.place}: {error}") from None
    except RecursionError:
        raise BenchError(f"{record.place}: it is nested too deeply") from None


def _note_lost_differences(records: Sequence[Record], rows: Sequence[Row]) -> None:
    """In a layout that we do not know, the part that varies may lie in a field that is not sent."""
    if len(rows) < 2 or any(row.messages != rows[0].messages for row in rows):
        return
    first = records[0].value
    last = records[-1].value
    if isinstance(first, dict) and isinstance(last, dict):
        differing = [name for name, value in first.items() if isinstance(value, str) and value != last.get(name)]
        if differing:
            names = printable(", ".join(differing)[:80])
            logger.warning("All prompts are the same: the rows differ only in %s. See --dataset-column.", names)
