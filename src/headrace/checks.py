"""Checks on one value of a request. Each raises an InvalidRequestError that names the field."""

import reprlib
from collections.abc import Sized

from headrace.errors import InvalidRequestError

INT32_MAX = 2**31 - 1


def check_integer(name: str, value: object, lowest: int, highest: int = INT32_MAX) -> None:
    if type(value) is not int or not lowest <= value <= highest:
        raise wrong_value(name, f"a whole number from {lowest} to {highest}", value)


def check_count(name: str, entries: Sized, limit: int) -> None:
    if len(entries) > limit:
        raise InvalidRequestError(f"{name} has {len(entries):,} entries, and the limit is {limit:,}", name)


def check_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise wrong_value(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"{name} holds a lone surrogate, {value[error.start]!r}", name) from None


def check_number(name: str, value: float, lowest: float, highest: float, above: bool = False) -> None:
    if type(value) not in (int, float) or not lowest <= value <= highest or (above and value == lowest):
        span = f"above {lowest} and at most {highest}" if above else f"from {lowest} to {highest}"
        raise wrong_value(name, f"a number {span}", value)


def check_type(name: str, value: object, kind: type) -> None:
    if type(value) is not kind:
        raise wrong_value(name, f"a {kind.__name__}", value)


def wrong_value(name: str, expected: str, value: object) -> InvalidRequestError:
    huge = isinstance(value, int) and value.bit_length() > 128  # Python refuses to print the longest
    shown = "a huge number" if huge else reprlib.repr(value)
    return InvalidRequestError(f"{name} must be {expected}, not {shown}", name)
