"""Numbers and booleans in the spellings that pydantic takes, since vLLM reads its requests with it."""

import re
from functools import cache
from typing import Any

from msgspec import inspect

_INTEGER = re.compile(r"\s*([+-]?[0-9][0-9_]*)(\.0+)?\s*")
_BOOLEANS = {
    **dict.fromkeys(["0", "f", "false", "n", "no", "off"], False),
    **dict.fromkeys(["1", "on", "t", "true", "y", "yes"], True),
}

_type_info = cache(inspect.type_info)


def respell(value: Any, wanted: Any) -> Any:
    """`value` with its numbers and booleans as the type `wanted` has them. Whatever does not fit is left as it is."""
    return _respell(value, _type_info(wanted))


def _respell(value: Any, wanted: inspect.Type) -> Any:
    match wanted, value:
        case inspect.Metadata(type=described), _:
            return _respell(value, described)
        case inspect.IntType(), bool() | float() | str():
            return _integer(value)
        case inspect.FloatType(), bool() | str():
            return _float(value)
        case inspect.BoolType(), str():
            return _BOOLEANS.get(value.lower(), value)
        case inspect.BoolType(), 0 | 1:
            return bool(value)
        case inspect.ListType(item_type=item_type), list():
            return [_respell(item, item_type) for item in value]
        case inspect.DictType(value_type=value_type), dict():
            return {key: _respell(item, value_type) for key, item in value.items()}
        case inspect.StructType(fields=fields), dict():
            given = (field for field in fields if field.encode_name in value)
            return value | {field.encode_name: _respell(value[field.encode_name], field.type) for field in given}
        case inspect.UnionType(types=members), str() if any(isinstance(m, inspect.StrType) for m in members):
            return value
        case inspect.UnionType(types=members), _:
            for member in members:
                value = _respell(value, member)
    return value


def _integer(value: bool | float | str) -> object:
    if not isinstance(value, str):
        return int(value) if float(value).is_integer() else value
    match = _INTEGER.fullmatch(value)
    try:
        return int(match[1]) if match else value
    except ValueError:
        return value


def _float(value: bool | str) -> object:
    try:
        return float(value)
    except ValueError:
        return value
