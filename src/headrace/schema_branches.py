"""The kinds of value that a JSON schema allows, for syntaxes in which each kind is written in its own way."""

from typing import Any, NamedTuple

Schema = dict[str, Any]

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")

_TYPE_OF = {str: "string", float: "number", int: "integer", bool: "boolean", list: "array", dict: "object"}
_MOST_VISITS = 2000  # references can multiply, or go round in a circle
_MORE_PATTERNS = "x-headrace-patterns"
_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")


class Branch(NamedTuple):
    type: str
    schema: Schema  # without references or alternatives at its top


def type_of(value: object) -> str:
    return _TYPE_OF.get(type(value), "null")


def branches(schema: object, root: Schema) -> list[Branch]:
    """Takes any JSON. What makes no sense as a schema allows everything."""
    found: list[Branch] = []
    pending = [_as_schema(schema)]
    for _ in range(_MOST_VISITS):
        if not pending:
            break
        current = pending.pop()
        combiner = next((name for name in _COMBINERS if name in current), None)
        if combiner:
            pending += reversed(_expanded(current, combiner, root))
        else:
            found += [Branch(name, current) for name in _types(current)]
    return found or [Branch(name, {}) for name in TYPES]


def listed_values(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    values = schema.get("enum")
    return values if isinstance(values, list) else None


def properties_of(schema: Schema) -> Schema:
    return _as_schema(schema.get("properties"))


def patterns_of(schema: Schema) -> list[str]:
    """All that a branch's strings have to match."""
    more = schema.get(_MORE_PATTERNS)
    if isinstance(more, list):
        return more
    return [schema["pattern"]] if "pattern" in schema else []


def _expanded(schema: Schema, combiner: str, root: Schema) -> list[Schema]:
    rest = {name: value for name, value in schema.items() if name != combiner}
    given = schema[combiner]
    if combiner == "$ref":
        return [_merged(_target(given, root), rest)]
    if not isinstance(given, list):
        return [rest]
    parts = [_as_schema(part) for part in given[:_MOST_VISITS] if part is not False]
    if combiner != "allOf":
        return [_merged(rest, part) for part in parts]
    for part in parts:
        rest = _merged(rest, part)
    return [rest]


def _merged(first: Schema, second: Schema) -> Schema:
    merged = first | second
    if "properties" in first and "properties" in second:
        merged["properties"] = properties_of(first) | properties_of(second)
    if isinstance(first.get("required"), list) and isinstance(second.get("required"), list):
        merged["required"] = first["required"] + second["required"]
    if "pattern" in first and "pattern" in second:
        merged[_MORE_PATTERNS] = [*patterns_of(first), *patterns_of(second)]
    return merged


def _target(reference: object, root: Schema) -> Schema:
    target = root
    for step in str(reference).split("/")[1:]:
        target = _as_schema(target.get(step.replace("~1", "/").replace("~0", "~")))
    return target


def _types(schema: Schema) -> list[str]:
    values = listed_values(schema)
    if values is not None:
        return list(dict.fromkeys(map(type_of, values)))
    given = schema.get("type")
    named = [name for name in TYPES if name == given or (isinstance(given, list) and name in given)]
    return named or list(TYPES)


def _as_schema(value: object) -> Schema:
    return value if isinstance(value, dict) else {}
