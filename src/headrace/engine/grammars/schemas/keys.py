"""The keywords that say which keys an object has, and how many."""

from itertools import combinations, islice
from typing import Any

from headrace.engine.grammars.schemas.document import Document, kinds, listed_values
from headrace.engine.grammars.schemas.patterns import (
    all_of,
    automaton_of,
    matches,
    none_of,
    one_of_texts,
    plain_pattern,
)
from headrace.engine.grammars.schemas.regex_syntax import PatternError
from headrace.engine.grammars.schemas.values import FORMAT_PATTERNS
from headrace.engine.grammars.schemas.vocabulary import NEVER_ENFORCED, LeaveOut, Schema, problem_with

_MOST_LISTED_KEYS = 64
_MOST_KEY_SETS = 128


def rewrite_keys(schema: Schema, document: Document, leave_out: LeaveOut) -> Schema:
    schema = dict(schema)
    names = schema.pop("propertyNames", True)
    if schema.get("patternProperties"):
        try:
            schema = _with_plain_patterns(schema)
        except PatternError:
            leave_out("patternProperties")
            del schema["patternProperties"]
            schema["additionalProperties"] = True
    if names not in (True, {}, {"type": "string"}):
        try:
            schema = _with_names(schema, names, document)
        except PatternError:
            leave_out("propertyNames")
    return _with_few_keys_listed(schema) if schema.get("patternProperties") else schema


def rewrite_key_counts(schema: Schema, leave_out: LeaveOut) -> Schema:
    """For a schema whose objects are closed. llguidance counts keys only where all declared ones are required."""
    required = list(dict.fromkeys(schema.get("required", [])))
    optional = [
        key for key, value in schema.get("properties", {}).items() if key not in required and value is not False
    ]
    is_closed = schema.get("additionalProperties") is False and not schema.get("patternProperties")
    least = max(schema.get("minProperties", 0) - len(required), 0)
    most = schema.get("maxProperties", len(required) + len(optional)) - len(required)
    binding = ["minProperties"] if least else []
    if "maxProperties" in schema and (most < len(optional) or not is_closed):
        binding.append("maxProperties")
    if not optional:
        return schema

    rest = {keyword: value for keyword, value in schema.items() if keyword not in ("minProperties", "maxProperties")}
    if not binding:
        return rest
    if is_closed and least <= 1 and (binding == ["minProperties"] or most == 1):  # which llguidance has
        return rest | {keyword: schema[keyword] for keyword in binding}
    sizes = range(least, min(most, len(optional)) + 1) if "maxProperties" in binding else [least]
    key_sets = list(islice((keys for size in sizes for keys in combinations(optional, size)), _MOST_KEY_SETS + 1))
    if not 0 < len(key_sets) <= _MOST_KEY_SETS:
        for keyword in binding:
            leave_out(keyword)
        return rest
    branches: list[Schema] = [{"required": list(keys)} for keys in key_sets]
    if "maxProperties" in binding:
        for branch in branches:
            branch["properties"] = dict.fromkeys([*required, *branch["required"]], True)
            branch["additionalProperties"] = False
    return rest | {"allOf": [*rest.get("allOf", []), {"anyOf": branches}]}


def counts_free_keys(schema: Schema) -> bool:
    """Whether its `minProperties` could be met by writing one key twice, which no grammar prevents."""
    is_open = schema.get("additionalProperties") is not False or bool(schema.get("patternProperties"))
    least: int = schema.get("minProperties", 0)
    return is_open and least - len(schema.get("required", [])) > 1


def _with_plain_patterns(schema: Schema) -> Schema:
    """llguidance needs patterns that exclude each other, so a key that would match several is not written."""
    given = schema["patternProperties"]
    plain = {plain_pattern(pattern): value for pattern, value in given.items()}
    if len(plain) == len(given) and not problem_with({"patternProperties": dict.fromkeys(plain, True)}):
        return schema | {"patternProperties": plain}
    apart = {}
    for pattern, value in given.items():
        others = [other for other in given if other != pattern]
        apart[plain_pattern(all_of([pattern, none_of(others)]))] = value
    if schema.get("additionalProperties", False) is not False:
        apart[plain_pattern(none_of(list(given)))] = schema["additionalProperties"]
    properties = {key: _with_patterns_values(value, key, given) for key, value in _declared(schema).items()}
    return schema | {"properties": properties, "patternProperties": apart, "additionalProperties": False}


def _with_names(schema: Schema, names: Any, document: Document) -> Schema:
    """`propertyNames` becomes a part of each pattern, and the pattern of any other key."""
    allowed = _names_pattern(names, document)
    patterns = schema.get("patternProperties", {})
    properties = {key: value if matches(allowed, key) else False for key, value in _declared(schema).items()}
    narrowed = {plain_pattern(all_of([pattern, allowed])): value for pattern, value in patterns.items()}
    other = schema.get("additionalProperties", not (schema.get("properties") or patterns))
    listed = _listed_names(names, document)
    if other is not False and listed is not None and not patterns:
        properties = {key: properties.get(key, other) for key in [*schema.get("properties", {}), *listed]} | properties
    elif other is not False:
        narrowed[plain_pattern(all_of([allowed, none_of(list(patterns))]) if patterns else allowed)] = other
        # A pattern binds the declared keys too, which `additionalProperties` does not.
        if declared := list(schema.get("properties", {})):
            pattern, _ = narrowed.popitem()
            narrowed[plain_pattern(all_of([pattern, none_of([one_of_texts(declared)])]))] = other
    return schema | {"properties": properties, "patternProperties": narrowed, "additionalProperties": False}


def _with_few_keys_listed(schema: Schema) -> Schema:
    """A pattern that has run out of keys would let a comma lead nowhere, and one with few would repeat them."""
    properties = _declared(schema)
    patterns = {}
    for pattern, value in schema["patternProperties"].items():
        keys = _few_keys(pattern)
        if keys is None:
            patterns[pattern] = value
        for key in keys or []:
            properties[key] = {"allOf": [properties[key], value]} if key in properties else value
    if len(patterns) == len(schema["patternProperties"]):
        return schema
    return schema | {"properties": properties, "patternProperties": patterns}


def _few_keys(pattern: str) -> list[str] | None:
    try:
        return automaton_of(pattern).texts(_MOST_LISTED_KEYS)
    except PatternError:
        return None


def _declared(schema: Schema) -> Schema:
    """Its properties, and the required keys with what they had as other keys."""
    declared = dict(schema.get("properties", {}))
    for key in schema.get("required", []):
        if key not in declared:
            is_matched = any(matches(pattern, key) for pattern in schema.get("patternProperties", {}))
            declared[key] = is_matched or schema.get("additionalProperties", True)
    return declared


def _with_patterns_values(value: Any, key: str, patterns: Schema) -> Any:
    theirs = [schema for pattern, schema in patterns.items() if matches(pattern, key)]
    return {"allOf": [value, *theirs]} if theirs else value


def _listed_names(names: Any, document: Document) -> list[str] | None:
    listed = [listed_values(alternative) for alternative in document.alternatives(names)]
    if None in listed:
        return None
    allowed = _names_pattern(names, document)
    keys = [key for values in listed for key in values or [] if isinstance(key, str)]
    return [key for key in keys if matches(allowed, key)]


def _names_pattern(names: Any, document: Document) -> str:
    if not isinstance(names, dict):
        return "^" if names else one_of_texts([])
    if names.keys() & {"oneOf", *NEVER_ENFORCED}:
        raise PatternError("no pattern says that")
    if "string" not in kinds(names):
        return one_of_texts([])
    parts = [_names_pattern(part, document) for part in names.get("allOf", [])]
    if "$ref" in names:
        parts.append(_names_pattern(document.target_of(names), document))
    if "anyOf" in names:
        parts.append("|".join(_names_pattern(part, document) for part in names["anyOf"]))
    if "not" in names:
        parts.append(none_of([_names_pattern(names["not"], document)]))
    if (values := listed_values(names)) is not None:
        parts.append(one_of_texts([value for value in values if isinstance(value, str)]))
    if "pattern" in names:
        parts.append(names["pattern"])
    elif names.get("format") in FORMAT_PATTERNS:
        parts.append(FORMAT_PATTERNS[names["format"]])
    if "minLength" in names or "maxLength" in names:
        parts.append(rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$")
    return all_of(parts)
