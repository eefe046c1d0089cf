"""From a file to prompts: ShareGPT, JSONL, CSV or plain text."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from headrace.bench.data.records import Record, from_json, from_lines, from_table, plain_key, plain_keys
from headrace.bench.data.text import read_text
from headrace.bench.job import BenchError
from headrace.bench.printable import printable

_PROMPT_KEYS = ("prompt", "text", "question", "query", "instruction", "input")
_LENGTH_KEYS = ("output_tokens", "max_tokens")
_FORMATS = {".json": "jsonl", ".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "csv", ".txt": "text"}


class Row(NamedTuple):
    messages: list[dict[str, str]]  # empty if the row holds no prompt
    max_tokens: int | None = None
    answer: str | None = None  # a ShareGPT conversation's second turn, or "" if it has none


def read_rows(path: Path, form: str = "custom", column: str | None = None) -> list[Row]:
    """`form` is jsonl, sharegpt, csv or text; custom goes by the file's name, or else by its first character."""
    if not (text := read_text(path)).strip():
        raise BenchError(f"{path} is empty")
    if fenced := re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.DOTALL):  # as copied from a chat or a ticket
        text = fenced[1]
    if form == "custom":
        form = _FORMATS.get(path.suffix.lower()) or ("jsonl" if re.match(r"\s*[\[{]", text) else "text")
    keys = (plain_key(column),) if column else _PROMPT_KEYS
    try:
        return [_row(record, keys) for record in _records(text, form, keys)]
    except BenchError as error:
        raise BenchError(printable(f"{path}, {error}")) from None


def _records(text: str, form: str, keys: Sequence[str]) -> Iterator[Record]:
    if form == "csv":
        return from_table(text, keys)
    return from_lines(text) if form == "text" else from_json(text)


def _row(record: Record, keys: Sequence[str]) -> Row:
    try:
        if isinstance(record.value, str):
            return Row(_turn("user", record.value))
        if not isinstance(record.value, dict):
            raise BenchError(f"expected an object or a string, not {_shown(record.value)}")
        fields = plain_keys(record.value)
        if key := next((key for key in keys if key in fields), None):
            user = _turn("user", fields[key])
            return Row(user and _turn("system", fields.get("system")) + user, _max_tokens(fields))
        if "conversations" in fields:
            return _conversation(_turns(fields["conversations"]))
        if "messages" in fields:
            return Row(_without_answer(_turns(fields["messages"])), _max_tokens(fields))
        raise BenchError(
            f"no field is called {', '.join(keys)}, messages or conversations (there are {', '.join(fields)[:80]}); "
            "name the prompt's with --dataset-column"
        )
    except BenchError as error:
        raise BenchError(f"{record.place}: {error}") from None


def _conversation(turns: list[dict[str, str]]) -> Row:
    """The first turn is the prompt and the second the answer, whoever speaks them."""
    system = turns[:1] if turns and turns[0]["role"] == "system" else []
    prompt, answer, *_ = [*(turn["content"] for turn in turns[len(system) :]), "", ""]
    user = _turn("user", prompt)
    return Row(user and system + user, answer=answer)


def _without_answer(turns: list[dict[str, str]]) -> list[dict[str, str]]:
    return turns[:-1] if turns and turns[-1]["role"] == "assistant" else turns


def _turns(value: object) -> list[dict[str, str]]:
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise BenchError(f"a conversation must be a list of objects, not {_shown(value)}")
    turns = []
    for turn in map(plain_keys, value):
        if "value" not in turn and "content" not in turn:
            raise BenchError(f"a turn has neither `value` nor `content`: {_shown(turn)}")
        role = plain_key(str(turn.get("role") or turn.get("from") or "user"))
        turns.append({"role": role, "content": _text(turn.get("value", turn.get("content")))})
    return turns


def _turn(role: str, value: object) -> list[dict[str, str]]:
    return [{"role": role, "content": content}] if (content := _text(value)) else []


def _text(value: object) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and "text" in part for part in value):
        return "\n".join(_text(part["text"]) for part in value)
    if not isinstance(value, str | None):
        raise BenchError(f"expected text, not {_shown(value)}")
    return (value or "").encode(errors="replace").decode().strip()  # JSON can spell half a character


def _max_tokens(fields: dict[str, Any]) -> int | None:
    for key in _LENGTH_KEYS:
        if (value := fields.get(key)) is not None and (text := str(value).strip()):
            if re.fullmatch(r"[1-9]([.,][0-9]+)?[eE]\+?0?[0-8]", text):  # a spreadsheet's "3.2E+01"
                text = f"{float(text.replace(',', '.')):.10g}"
            # "1.000" could be one or a thousand; a spreadsheet's "32.0" or "32,00" cannot be mistaken.
            if not (whole := re.fullmatch(r"0*([1-9][0-9]{0,8})([.,]00?)?", text)):
                raise BenchError(f"{key} must be a whole number of at least 1, in digits alone, not {_shown(value)}")
            return int(whole[1])
    return None


def _shown(value: object) -> str:
    return repr(value)[:60]
