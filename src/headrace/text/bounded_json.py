"""JSON from a client. Parsing holds the GIL and its objects outweigh their text, so it is measured first."""

import json
from array import array
from itertools import accumulate
from typing import Any

from headrace.errors import InvalidRequestError
from headrace.limits import MAX_JSON_DEPTH, MAX_JSON_PARTS, MAX_JSON_VALUES

_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes


def load_json(text: bytes | str, name: str, param: str | None = None) -> Any:
    """NaN and lone surrogates get through, to be refused later by their field's name."""
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    if excess := _excess(data):
        raise InvalidRequestError(f"{name} is past a limit: its JSON {excess}", param)
    try:
        return json.loads(data.decode("utf-8-sig", "surrogatepass"))
    except ValueError as error:
        raise InvalidRequestError(f"{name} is not valid JSON: {error}", param) from None


def _excess(data: bytes) -> str | None:
    """The limit that is passed, if any. A few passes over the bytes, with no object made for a value."""
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_PUNCTUATION)
    too_many_parts = f"has more than {MAX_JSON_PARTS:,} strings, objects and arrays"
    if (strings := marks.count(b'"') // 2) > MAX_JSON_PARTS:
        return too_many_parts
    structure = b"".join(marks.split(b'"')[::2])
    changes = structure.translate(_DEPTH_CHANGES, b",")
    if max(accumulate(array("b", changes[: 2 * MAX_JSON_PARTS])), default=0) > MAX_JSON_DEPTH:
        return f"nests deeper than {MAX_JSON_DEPTH} levels"
    if strings + len(changes) // 2 > MAX_JSON_PARTS:
        return too_many_parts
    return f"has more than {MAX_JSON_VALUES:,} values" if structure.count(b",") >= MAX_JSON_VALUES else None
