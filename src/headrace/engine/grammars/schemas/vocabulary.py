"""The keywords of JSON Schema, by what they hold, and a way to ask llguidance about a schema."""

import json
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher

Schema = dict[str, Any]
LeaveOut = Callable[[str], None]  # is told a keyword that will not be enforced, and may raise

TYPES = ("null", "boolean", "number", "integer", "string", "array", "object")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")

ONE_SCHEMA = ("additionalProperties", "propertyNames", "items", "additionalItems", "not")
LISTS_OF_SCHEMAS = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
MAPS_OF_SCHEMAS = ("properties", "patternProperties")

# Any keyword that this module does not name is only an annotation.
NEVER_ENFORCED = (
    "$dynamicRef",
    "$recursiveRef",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "if",
    "unevaluatedItems",
    "unevaluatedProperties",
)


def well_formed(keyword: str, value: object) -> bool | None:
    """None for an annotation."""
    if keyword == "items" and isinstance(value, list):
        return all(map(_is_schema, value))
    if keyword in ONE_SCHEMA:
        return _is_schema(value)
    if keyword in LISTS_OF_SCHEMAS:
        return isinstance(value, list) and all(map(_is_schema, value))
    if keyword in MAPS_OF_SCHEMAS:
        return isinstance(value, dict)
    if keyword in COUNTS:
        return isinstance(value, int | float) and not isinstance(value, bool) and value >= 0 and value % 1 == 0
    if keyword in (*BOUNDS, "multipleOf"):
        return isinstance(value, int | float) and (keyword.startswith("exclusive") or not isinstance(value, bool))
    match keyword:
        case "$ref" | "pattern" | "format":
            return isinstance(value, str)
        case "type":
            return all(name in TYPES for name in (value if isinstance(value, list) else [value]))
        case "required":
            return isinstance(value, list) and all(isinstance(name, str) for name in value)
        case "enum":
            return isinstance(value, list)
        case "uniqueItems":
            return isinstance(value, bool)
    return True if keyword in ("const", *NEVER_ENFORCED) else None


def with_parts_changed(schema: Schema, change: Callable[[Any], Any]) -> Schema:
    """A copy in which each schema directly within this one has been through `change`."""
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in MAPS_OF_SCHEMAS:
            changed[keyword] = {name: change(part) for name, part in value.items()}
        elif keyword in LISTS_OF_SCHEMAS and isinstance(value, list):
            changed[keyword] = [change(part) for part in value]
        elif keyword in ONE_SCHEMA:
            changed[keyword] = change(value)
    return changed


def problem_with(schema: Schema) -> str:
    """llguidance's own words, which are not for users. Empty if it takes the schema."""
    return LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))


def _is_schema(value: object) -> bool:
    return isinstance(value, dict | bool)
