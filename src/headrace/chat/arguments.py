"""Reads a call's arguments in the model's syntax, and passes them on as JSON."""

import json
import re
from collections import defaultdict

from headrace.chat.cursor import Cursor, Emit, Waits
from headrace.chat.json_scanner import JsonScanner
from headrace.errors import InvalidRequestError
from headrace.limits import MAX_JSON_DEPTH
from headrace.reply_syntax import Pairs, spellings
from headrace.schema_branches import TYPES, Schema, branches, properties_of, type_of
from headrace.text.bounded_json import load_json

_WORD = re.compile(r"[\w.+-]*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", "'": "'", '"': '"'}


def read_json(cursor: Cursor, emit: Emit) -> Waits[bool]:
    """An object, array or string, as it is written. False if there is none, or it is cut off."""
    if (yield from cursor.peek()) not in ("{", "[", '"'):
        return False
    scanner = JsonScanner(cursor.at)
    while True:
        complete = scanner.scan(cursor.text)
        end = len(cursor.text) if cursor.ended and not complete else scanner.position
        emit(cursor.text[cursor.at : end])
        cursor.at = end
        if complete or cursor.ended:
            return complete
        yield


class PairReader:
    """Each method is false if its text is cut off or malformed. What it has stepped over, it has passed on."""

    def __init__(self, cursor: Cursor, pairs: Pairs, root: Schema, emit: Emit) -> None:
        self._cursor = cursor
        self._pairs = pairs
        self._root = root
        self._emit = emit

    def read(self, ending: str) -> Waits[bool]:
        """All the pairs, and the `ending` after them."""
        declared = defaultdict(list)
        for branch in branches(self._root, self._root):
            for key, schema in properties_of(branch.schema).items():
                declared[key].append(schema)
        return (yield from self._object(ending, declared, depth=0))

    def _object(self, ending: str, declared: dict[str, list[object]], depth: int) -> Waits[bool]:
        cursor = self._cursor
        self._emit("{")
        first = True
        while not (yield from cursor.take(ending)):
            separator = "" if first else self._pairs.separator
            if not (yield from cursor.take(separator + self._pairs.before_key)):
                return False
            key, is_whole = yield from self._key(declared)
            self._emit(("" if first else ", ") + _quoted(key) + (": " if is_whole else ""))
            if not is_whole or not (yield from self._value(declared.get(key), depth)):
                return False
            first = False
        self._emit("}")
        return True

    def _key(self, declared: dict[str, list[object]]) -> Waits[tuple[str, bool]]:
        endings = spellings(self._pairs.after_key)
        # A declared key may hold the sign that ends any other.
        known = {key + ending: key for key in declared for ending in endings}
        found = yield from self._cursor.take_any(known)
        if found is not None:
            return known[found], True
        key, ending = yield from self._cursor.read_until(endings)
        return key, ending is not None

    def _value(self, schemas: list[object] | None, depth: int) -> Waits[bool]:
        if self._pairs.values == "bare":
            return (yield from self._bare(self._types(schemas)))
        first = yield from self._cursor.peek()
        if self._pairs.values == "quoted":
            return (yield from self._quoted_value(depth))
        if first == "'":
            return (yield from self._python_string())
        if first in ("{", "[", '"'):
            return (yield from read_json(self._cursor, self._emit))
        return (yield from self._word())

    def _types(self, schemas: list[object] | None) -> set[str]:
        if schemas is None:
            schemas = [self._root.get("additionalProperties")]
        return {branch.type for schema in schemas for branch in branches(schema, self._root)} or set(TYPES)

    def _bare(self, types: set[str]) -> Waits[bool]:
        """Only the schema tells the string `1` from the number."""
        cursor = self._cursor
        endings = spellings(self._pairs.after_value)
        if types == {"string"}:
            return (yield from self._raw_string(endings))
        if "string" not in types and (yield from cursor.peek()) in ("{", "["):
            return (yield from read_json(cursor, self._emit)) and (yield from cursor.take(self._pairs.after_value))
        text, ending = yield from cursor.read_until(endings)
        if ending is None:
            self._emit(text)
            return False
        self._emit(_bare_as_json(text, types))
        return True

    def _raw_string(self, endings: list[str]) -> Waits[bool]:
        self._emit('"')
        if not (yield from self._cursor.pass_until(endings, self._emit_escaped)):
            return False
        yield from self._cursor.take_any(endings)
        self._emit('"')
        return True

    def _python_string(self) -> Waits[bool]:
        cursor = self._cursor
        cursor.at += 1
        self._emit('"')
        while sign := (yield from cursor.pass_until(("'", "\\"), self._emit_escaped)):
            cursor.at += 1
            if sign == "'":
                self._emit('"')
                return True
            escaped = yield from cursor.peek()
            cursor.at += len(escaped)
            self._emit_escaped(_PYTHON_ESCAPES.get(escaped, sign + escaped))
        return False

    def _quoted_value(self, depth: int) -> Waits[bool]:
        opening = yield from self._cursor.take_any((self._pairs.quote, "{", "["))
        if opening is None:
            return (yield from self._word())
        if opening == self._pairs.quote:
            return (yield from self._raw_string([opening]))
        if depth > MAX_JSON_DEPTH:
            return False
        if opening == "{":
            return (yield from self._object("}", {}, depth + 1))
        self._emit("[")
        first = True
        while not (yield from self._cursor.take("]")):
            if not first:
                if not (yield from self._cursor.take(self._pairs.separator)):
                    return False
                self._emit(", ")
            if not (yield from self._quoted_value(depth + 1)):
                return False
            first = False
        self._emit("]")
        return True

    def _word(self) -> Waits[bool]:
        word = yield from self._cursor.read_run(_WORD)
        self._emit(_PYTHON_WORDS.get(word, word))
        return bool(word)

    def _emit_escaped(self, text: str) -> None:
        self._emit(_quoted(text)[1:-1])


def _bare_as_json(text: str, types: set[str]) -> str:
    literal = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = load_json(literal, "a value")
        json.dumps(value, allow_nan=False)
    except (InvalidRequestError, ValueError):
        return _quoted(text)
    kind = type_of(value)
    fits = kind in types or (kind == "integer" and "number" in types) or "string" not in types
    return literal if fits and kind != "string" else _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
