"""From a JSON body to a typed request, with errors that name the field."""

import json
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from headrace.checks import check_text
from headrace.errors import InvalidRequestError
from headrace.text.bounded_json import load_json

T = TypeVar("T")

Unsupported = Mapping[str, tuple[Any, ...]]  # fields that would change the answer, each with its values that would not

LOWEST_TOP_P = 1e-5  # stands for 0, in the protocols that allow it

_AT_PATH = re.compile(r"(?P<problem>.*) - at (?:`key` in )?`\$\.(?P<field>.*)`", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(?P<field>.*)`")


def parse_request(body: bytes, request_type: type[T], unsupported: Unsupported) -> T:
    """Null means absent, and fields that are neither in the type nor in `unsupported` are dropped."""
    return convert_fields(parse_object(body), request_type, unsupported)


def parse_object(text: bytes | str, name: str = "the body") -> dict[str, Any]:
    if not isinstance(fields := load_json(text, name), dict):
        raise InvalidRequestError(f"{name} must be a JSON object")
    return {key: value for key, value in fields.items() if value is not None and key.isascii()}


def convert_fields(
    fields: Mapping[str, Any], request_type: type[T], unsupported: Unsupported, strict: bool = True
) -> T:
    """Unless `strict`, "100" and "false" may stand for 100 and false."""
    for name, value in fields.items():
        if name in unsupported and value not in unsupported[name]:
            raise InvalidRequestError(f"{name} is not supported", name)
    try:
        return msgspec.convert(fields, request_type, str_keys=True, strict=strict)
    except msgspec.ValidationError as error:
        raise _named(str(error)) from None
    except UnicodeError:  # a lone surrogate in a key, and msgspec does not say where
        for name, value in fields.items():
            check_text(name, json.dumps(value, ensure_ascii=False))
        raise


def _named(message: str) -> InvalidRequestError:
    if match := _AT_PATH.fullmatch(message):
        field = match["field"].removesuffix("[...]")
        return InvalidRequestError(f"{field} is wrong: {match['problem']}", field)
    if match := _MISSING.fullmatch(message):
        return InvalidRequestError(f"{match['field']} is missing", match["field"])
    return InvalidRequestError(message)
