"""From a file to prompts: ShareGPT, JSONL, a table or plain text."""

import logging
from collections.abc import Sequence
from pathlib import Path

from headrace.bench.data.layouts import PROMPT_KEYS, Row, read_row
from headrace.bench.job import BenchError
from headrace.printable import printable
from headrace.tables.records import NoHeaderError, Record, TableError, plain_key
from headrace.tables.table import Form, Table

logger = logging.getLogger(__name__)

_FORMS: dict[str, Form] = {"sharegpt": "jsonl", "jsonl": "jsonl", "csv": "csv", "text": "text"}


def read_rows(path: Path, form: str = "custom", column: str | None = None) -> list[Row]:
    """`form` is jsonl, sharegpt, csv or text; custom goes by the file's name, or else by its first line."""
    column = column and plain_key(column)
    try:
        table = Table(path, (column,) if column else PROMPT_KEYS, _FORMS.get(form))
        records = list(table)
    except NoHeaderError as error:
        advice = "name the column with --dataset-column, or read each line as a prompt with --dataset-name text"
        raise BenchError(f"{error}; {advice}") from None
    except TableError as error:
        raise BenchError(str(error)) from None
    for note in table.notes:
        logger.warning(note)
    try:
        rows = [_row(record, column) for record in records]
    except BenchError as error:
        raise BenchError(printable(f"{path}, {error}")) from None
    _note_lost_differences(records, rows)
    return rows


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
