"""A schema as it is sent, tidied: well formed, without annotations, and with all its definitions in one place."""

from collections.abc import Callable
from typing import Any

from headrace.engine.grammars.schemas.references import References
from headrace.engine.grammars.schemas.vocabulary import COUNTS, Schema, well_formed, with_parts_changed

Mistake = Callable[[str, str], None]  # is told a keyword and what is wrong with it, and may raise

_TYPE_OF = {str: "string", float: "number", int: "number", bool: "boolean", list: "array", dict: "object"}
_KINDS = frozenset([*_TYPE_OF.values(), "null"])


class Document:
    def __init__(self, schema: Schema, mistake: Mistake) -> None:
        self._mistake = mistake
        self._references = References(schema)
        self._names: dict[int, str] = {}
        self._to_define: list[Any] = []
        self.root: Schema = self._tidy(schema)
        self.definitions: Schema = {}
        for target in self._to_define:  # which grows meanwhile
            self.definitions[self._names[id(target)]] = self._tidy(target)

    def target_of(self, schema: Schema) -> Any:
        return self.definitions[schema["$ref"].rpartition("/")[2]]

    def alternatives(self, schema: Any, within: tuple[str, ...] = ()) -> list[Schema]:
        """Schemas without choices or references at their top. A value that fits `schema` fits one of them."""
        if not isinstance(schema, dict):
            return [{}] if schema else []
        if "$ref" in schema and schema["$ref"] not in within:
            parts = [self.target_of(schema)]
            within = (*within, schema["$ref"])
        else:
            parts = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf", [])[:1]
        own = {name: value for name, value in schema.items() if name not in ("$ref", "anyOf", "oneOf", "allOf")}
        if not parts:
            return [own]
        return [_either_of(each, own) for part in parts for each in self.alternatives(part, within)]

    def _tidy(self, schema: Any) -> Any:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            self._mistake("properties", "a schema within it is neither an object nor a boolean")
            return True
        kept = {}
        for keyword, value in schema.items():
            verdict = well_formed(keyword, value)
            if verdict:
                kept[keyword] = int(value) if keyword in COUNTS else value
            elif verdict is not None and value is not None:
                self._mistake(keyword, f"its `{keyword}` cannot be {value!r:.60}")
        if "$ref" in kept:
            try:
                kept["$ref"] = self._define(self._references.target_of(schema))
            except ValueError as error:
                self._mistake("$ref", str(error))
                del kept["$ref"]
        return with_parts_changed(kept, self._tidy)

    def _define(self, target: Any) -> str:
        if id(target) not in self._names:
            self._names[id(target)] = str(len(self._names))
            self._to_define.append(target)
        return f"#/$defs/{self._names[id(target)]}"


def listed_values(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    values: list[Any] | None = schema.get("enum")
    return values


def kinds(schema: Schema) -> frozenset[str]:
    """The types that its values may have, with integers as numbers."""
    given = schema.get("type", list(_KINDS))
    names = given if isinstance(given, list) else [given]
    found = frozenset("number" if name == "integer" else name for name in names)
    values = listed_values(schema)
    return found if values is None else found & {_TYPE_OF.get(type(value), "null") for value in values}


def _either_of(first: Schema, second: Schema) -> Schema:
    """Asks no more than both do together."""
    merged = second | first
    if "properties" in first and "properties" in second:
        merged["properties"] = second["properties"] | first["properties"]
    if first.get("required") and second.get("required"):
        merged["required"] = first["required"] + second["required"]
    return merged
