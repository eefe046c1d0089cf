"""Checks on the values of a request. Each raises an InvalidRequestError that names the field."""

import enum
import re
import reprlib
from collections.abc import Sized
from functools import cache
from typing import Any, get_args

import msgspec

from headrace.errors import InvalidRequestError

INT32_MAX = 2**31 - 1

_FIELD_IN_ERROR = re.compile(r"`\$\.(\w+)[^`]*`$")


def whole_number(lowest: int, highest: int = INT32_MAX) -> msgspec.Meta:
    return msgspec.Meta(ge=lowest, le=highest, description=f"a whole number from {lowest} to {highest}")


def number(lowest: float, highest: float) -> msgspec.Meta:
    return msgspec.Meta(ge=lowest, le=highest, description=f"a number from {lowest} to {highest}")


def check_fields(settings: msgspec.Struct, prefix: str = "") -> None:
    """Hold the fields to their annotations, as msgspec does when it decodes. `prefix` goes before a field's name."""
    try:
        msgspec.convert(settings, _twin(type(settings)), from_attributes=True)
    except UnicodeEncodeError as error:  # in a key of a mapping, and msgspec does not say of which
        raise InvalidRequestError(f"a key holds a lone surrogate, {error.object[error.start]!r}") from None
    except msgspec.ValidationError as error:
        place = _FIELD_IN_ERROR.search(str(error))
        assert place is not None
        name = place[1]
        annotation = next(field.type for field in msgspec.structs.fields(settings) if field.name == name)
        if expected := _description(annotation):
            raise wrong_value(prefix + name, expected, getattr(settings, name)) from None
        raise InvalidRequestError(f"{prefix}{name} is wrong: {error}", prefix + name) from None


@cache
def _twin(kind: type[msgspec.Struct]) -> type[msgspec.Struct]:
    """A class with the same fields and no `__post_init__`, so that a check made there does not call itself.

    Enums are left out: msgspec takes their values, and not their members.
    """
    fields = [field for field in msgspec.structs.fields(kind) if not isinstance(field.type, enum.EnumMeta)]
    return msgspec.defstruct(kind.__name__, [(field.name, field.type) for field in fields])


def _description(annotation: Any) -> str | None:
    """The words of the outermost `Meta` that has some."""
    parts = get_args(annotation)
    own = (part.description for part in parts if isinstance(part, msgspec.Meta))
    return next(filter(None, [*own, *map(_description, parts)]), None)


def check_integer(name: str, value: object, lowest: int, highest: int = INT32_MAX) -> None:
    if type(value) is not int or not lowest <= value <= highest:
        raise wrong_value(name, f"a whole number from {lowest} to {highest}", value)


def check_number(name: str, value: float, lowest: float, highest: float) -> None:
    if type(value) not in (int, float) or not lowest <= value <= highest:
        raise wrong_value(name, f"a number from {lowest} to {highest}", value)


def check_count(name: str, entries: Sized, limit: int) -> None:
    if len(entries) > limit:
        raise InvalidRequestError(f"{name} has {len(entries):,} entries, and the limit is {limit:,}", name)


def check_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise wrong_value(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise _lone_surrogate(name, error) from None


def check_json(name: str, value: object) -> None:
    """The value can be written as JSON in UTF-8, so no string in it, at any depth, holds a lone surrogate."""
    try:
        msgspec.json.encode(value)
    except UnicodeEncodeError as error:
        raise _lone_surrogate(name, error) from None
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{name} is wrong: {error}", name) from None


def _lone_surrogate(name: str, error: UnicodeEncodeError) -> InvalidRequestError:
    return InvalidRequestError(f"{name} holds a lone surrogate, {error.object[error.start]!r}", name)


def check_type(name: str, value: object, kind: type) -> None:
    if type(value) is not kind:
        raise wrong_value(name, f"a {kind.__name__}", value)


def wrong_value(name: str, expected: str, value: object) -> InvalidRequestError:
    try:
        shown = reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        shown = "a huge number"
    return InvalidRequestError(f"{name} must be {expected}, not {shown}", name)
