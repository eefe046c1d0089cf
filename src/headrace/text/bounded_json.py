"""JSON from a client. Parsing holds the GIL and its objects outweigh their text, so it is measured first."""

import codecs
import json
from array import array
from itertools import accumulate
from typing import Any

import msgspec

from headrace.errors import InvalidRequestError
from headrace.limits import MAX_JSON_DEPTH, MAX_JSON_PARTS, MAX_JSON_VALUES

_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes


def load_json(text: bytes | str, name: str, param: str | None = None) -> Any:
    """No string of the result holds a lone surrogate. NaN gets through, to be refused later by its field's name."""
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    data = data.removeprefix(codecs.BOM_UTF8)
    if excess := _excess(data):
        raise InvalidRequestError(f"{name} is past a limit: its JSON {excess}", param)
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeError):
        return _load_as_python_does(data, name, param)


def _load_as_python_does(data: bytes, name: str, param: str | None) -> Any:
    """Python's parser is slower, but it says where a fault lies, and takes the -Infinity that bans a token."""
    try:
        value = json.loads(data.decode(errors="surrogatepass"))
    except ValueError as error:
        raise InvalidRequestError(f"{name} is not valid JSON: {error}", param) from None
    if not isinstance(value, dict):
        _refuse_surrogates(value, name, param)
        return value
    _refuse_surrogates(list(value), f"a key of {name}", param)
    for key, member in value.items():
        _refuse_surrogates(member, f"{key[:100]} in {name}", param or key[:100])
    return value


def _refuse_surrogates(value: object, name: str, param: str | None) -> None:
    try:
        msgspec.json.encode(value)
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"{name} holds a lone surrogate, {error.object[error.start]!r}", param) from None


def _excess(data: bytes) -> str | None:
    """The limit that is passed, if any. A few passes over the bytes, with no object made for a value."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _NOT_PUNCTUATION)
    too_many_parts = f"has more than {MAX_JSON_PARTS:,} strings, objects and arrays"
    strings = marks.count(b'"') // 2
    if strings > MAX_JSON_PARTS:
        return too_many_parts

    outside_strings = b"".join(marks.split(b'"')[::2])
    changes = outside_strings.translate(_DEPTH_CHANGES, b",")
    depths = accumulate(array("b", changes[: 2 * MAX_JSON_PARTS]))
    if max(depths, default=0) > MAX_JSON_DEPTH:
        return f"nests deeper than {MAX_JSON_DEPTH} levels"
    if strings + len(changes) // 2 > MAX_JSON_PARTS:
        return too_many_parts
    if outside_strings.count(b",") >= MAX_JSON_VALUES:
        return f"has more than {MAX_JSON_VALUES:,} values"
    return None
