"""From a JSON body to a typed request, with errors that name the field."""

import asyncio
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from headrace.errors import InvalidRequestError
from headrace.protocols.lax import respell
from headrace.text.bounded_json import load_json

T = TypeVar("T")

Unsupported = Mapping[str, tuple[Any, ...]]  # fields that would change the answer, each with its values that would not

# llama.cpp's way to choose an adapter, and SGLang's. If they were dropped, the base would answer.
ADAPTER_FIELDS: Unsupported = {"lora": ([],), "lora_path": ("",)}

_INLINE_BYTES = 128 << 10  # a few milliseconds of parsing at worst
# One thread: however many large bodies arrive, the loop then gets every other turn with the GIL.
_LARGE_BODIES = ThreadPoolExecutor(1, "large-bodies")

_AT_PATH = re.compile(r"(?P<problem>.*) - at (?:`key` in )?`\$\.(?P<field>.*)`", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(?P<field>.*)`")


async def parse_body(body: bytes, parse: Callable[[dict[str, Any]], T]) -> T:
    """Give the body's fields to `parse`."""
    return await off_loop_if_large(len(body), lambda: parse(parse_object(body)))


async def off_loop_if_large(input_bytes: int, work: Callable[[], T]) -> T:
    """For work that grows with its input. That on a large one is done on a thread, so that it stalls no stream."""
    if input_bytes <= _INLINE_BYTES:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_LARGE_BODIES, work)


def parse_object(text: bytes | str, name: str = "the body") -> dict[str, Any]:
    """Null means absent."""
    fields = load_json(text, name)
    if not isinstance(fields, dict):
        raise InvalidRequestError(f"{name} must be a JSON object")
    return {key: value for key, value in fields.items() if value is not None}


def convert_fields(
    fields: Mapping[str, Any], request_type: type[T], unsupported: Unsupported, strict: bool = True
) -> T:
    """Fields in neither the type nor `unsupported` are dropped. Unless `strict`, "4" and 4.0 may stand for 4."""
    for name in unsupported:
        if name in fields and not _is_among(fields[name], unsupported[name], strict):
            raise InvalidRequestError(f"{name} is not supported", name)
    if not strict:
        with suppress(msgspec.ValidationError):  # most requests need no respelling
            return msgspec.convert(fields, request_type, str_keys=True)
        fields = respell(dict(fields), request_type)
    try:
        return msgspec.convert(fields, request_type, str_keys=True, strict=strict)
    except msgspec.ValidationError as error:
        raise _named(str(error)) from None


def _is_among(value: object, harmless: tuple[Any, ...], strict: bool) -> bool:
    return any(each == (value if strict else respell(value, type(each))) for each in harmless)


def _named(message: str) -> InvalidRequestError:
    if match := _AT_PATH.fullmatch(message):
        field = match["field"].removesuffix("[...]")
        return InvalidRequestError(f"{field} is wrong: {match['problem']}", field)
    if match := _MISSING.fullmatch(message):
        return InvalidRequestError(f"{match['field']} is missing", match["field"])
    return InvalidRequestError(message)
