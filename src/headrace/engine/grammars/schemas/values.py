"""The keywords of strings, numbers and arrays."""

import json
from itertools import combinations, islice, permutations
from typing import Any

from headrace.engine.grammars.schemas.document import Document, kinds, listed_values
from headrace.engine.grammars.schemas.patterns import plain_patterns
from headrace.engine.grammars.schemas.regex_syntax import PatternError
from headrace.engine.grammars.schemas.vocabulary import BOUNDS, LeaveOut, Schema, problem_with

_LIBRARY_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")

# llguidance's own allow what pydantic and zod refuse: the year 0, any 29th of February, a leap second.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURS = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_MINUTE})"
_HEX = "[0-9a-fA-F]"
_UUID = f"{_HEX}{{8}}-{_HEX}{{4}}-%s{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
FORMAT_PATTERNS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "email": r"^[\w%'+-]+(?:\.[\w%'+-]+)*@(?:[A-Za-z0-9]+(?:-[A-Za-z0-9]+)*\.)+[A-Za-z]{2,24}$",
    "uuid": f"^{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    **{f"uuid{version}": f"^{_UUID % version}$" for version in range(1, 9)},
}

_LONGEST_STRING = 1 << 30
_LARGEST_BOUND = 10**18  # llguidance reckons in 64 bits
_LARGEST_EXACT = 2**53  # it reads a listed number as a float
_SMALLEST_BOUND = 1e-30
_LONGEST_BOUNDED_LIST = 10_000  # each place in one is a rule of its own
_MOST_LISTED_SETS = 256


def rewrite_string(schema: Schema, leave_out: LeaveOut) -> Schema:
    schema = dict(schema)
    if "maxLength" in schema:
        schema["maxLength"] = min(schema["maxLength"], _LONGEST_STRING)
    patterns = []
    if "pattern" in schema:
        try:
            patterns = plain_patterns(schema.pop("pattern"))
        except PatternError:
            leave_out("pattern")

    name = schema.pop("format", None)
    if name in FORMAT_PATTERNS and not patterns and listed_values(schema) is None:
        patterns = [FORMAT_PATTERNS[name]]
    elif name in _LIBRARY_FORMATS:
        if patterns and problem_with(_with_patterns({"type": "string", "format": name}, patterns)):
            leave_out("format")  # the pattern spells it in another way
        else:
            schema["format"] = name
    return _with_patterns(schema, patterns)


def rewrite_number(schema: Schema, leave_out: LeaveOut) -> Schema:
    schema = dict(schema)
    for keyword in BOUNDS:
        bound = schema.get(keyword, 0)
        if abs(bound) <= _LARGEST_BOUND and not 0 < abs(bound) < _SMALLEST_BOUND:
            continue
        is_lower = keyword.endswith("inimum")
        inward = 1 if is_lower else -1
        if abs(bound) < _SMALLEST_BOUND:
            schema[keyword] = inward * _SMALLEST_BOUND if bound * inward > 0 else 0
        elif bound * inward < 0:
            schema[keyword] = -inward * _LARGEST_BOUND
        else:
            leave_out(keyword)
            del schema[keyword]
    if any(isinstance(value, int) and abs(value) > _LARGEST_EXACT for value in listed_values(schema) or []):
        keyword = "const" if "const" in schema else "enum"
        leave_out(keyword)
        del schema[keyword]
    if "multipleOf" in schema and problem_with({"type": "number", "multipleOf": schema["multipleOf"]}):
        leave_out("multipleOf")
        del schema["multipleOf"]
    return schema


def rewrite_array(schema: Schema, document: Document, leave_out: LeaveOut) -> Schema:
    schema = dict(schema)
    if schema.get("maxItems", 0) > _LONGEST_BOUNDED_LIST >= schema.get("minItems", 0):
        schema["maxItems"] = _LONGEST_BOUNDED_LIST
    if schema.pop("uniqueItems", False) and "array" in kinds(schema) and schema.get("maxItems", 2) > 1:
        sets = _all_sets(schema, document)
        if sets is None:
            leave_out("uniqueItems")
        else:
            if _all_fit(sets, schema["items"], document):
                del schema["items"]  # or it would be compiled again for each place in each list
            others = [{"type": sorted(kinds(schema) - {"array"})}] if kinds(schema) != {"array"} else []
            schema["allOf"] = [*schema.get("allOf", []), {"anyOf": [{"enum": sets}, *others]}]
    return schema


def _with_patterns(schema: Schema, patterns: list[str]) -> Schema:
    if patterns:
        schema["pattern"] = patterns[-1]
    if others := [{"pattern": pattern} for pattern in patterns[:-1]]:
        schema["allOf"] = [*schema.get("allOf", []), *others]
    return schema


def _all_fit(sets: list[list[Any]], items: Schema, document: Document) -> bool:
    values = {json.dumps(value): value for each in sets for value in each}.values()
    return not any(
        problem_with({"allOf": [items, {"const": value}], "$defs": document.definitions}) for value in values
    )


def _all_sets(schema: Schema, document: Document) -> list[list[Any]] | None:
    """Every list of different items, if there are few. If only their orders are too many, each in one order."""
    if "prefixItems" in schema or not isinstance(schema.get("items"), dict):
        return None
    distinct: dict[str, Any] = {}
    for alternative in document.alternatives(schema["items"]):
        values = [False, True] if alternative == {"type": "boolean"} else listed_values(alternative)
        if values is None:
            return None
        distinct |= {json.dumps(value, sort_keys=True): value for value in values}
    sizes = range(schema.get("minItems", 0), min(len(distinct), schema.get("maxItems", len(distinct))) + 1)
    for arrange in (permutations, combinations):
        every = (list(each) for size in sizes for each in arrange(distinct.values(), size))
        sets = list(islice(every, _MOST_LISTED_SETS + 1))
        if len(sets) <= _MOST_LISTED_SETS:
            return sets
    return None
