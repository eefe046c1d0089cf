"""Rewrites a JSON schema so that an object which declares its keys can have no others.

JSON Schema allows any other key by default, and a model that is allowed to invent keys goes on until its tokens are
spent. Several schemas can describe one value, through `allOf`, `anyOf`, `oneOf` and `$ref`. Each is closed over the
keys that it or one of its *partners* declares, so that they can still be met together. Whatever fits the result also
fits the original.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from headrace.engine.grammars.schemas.references import References
from headrace.engine.grammars.schemas.vocabulary import Schema

_ALTERNATIVES = ("anyOf", "oneOf")
_ABOUT_KEYS = ("properties", "patternProperties", "additionalProperties", "required", "minProperties", "const", "enum")
_ABOUT_ITEMS = ("items", "prefixItems", "additionalItems")


def close_objects(schema: Schema) -> Schema:
    return _Closer(schema).run()


class _Closer:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._references = References(root)
        # A definition is closed once for each set of partners that it is used with.
        self._names: dict[tuple[int, ...], str] = {}
        self._to_define: list[tuple[str, Any, list[Schema]]] = []

    def run(self) -> Schema:
        closed: Schema = self._close(self._root, [])
        definitions = {}
        while self._to_define:
            name, target, partners = self._to_define.pop()
            definitions[name] = self._close(target, partners)
        if definitions:
            closed["$defs"] = definitions
        return closed

    def _close(self, schema: Any, partners: list[Schema]) -> Any:
        """`partners` are the schemas elsewhere that may describe the same value."""
        if not isinstance(schema, dict):
            return schema
        closed = {keyword: value for keyword, value in schema.items() if keyword != "$defs"}
        self._close_parts(schema, closed, partners)
        partners = _relevant([*partners, *self._reachable(self._parts(schema))])
        self._close_values(closed, partners)
        self._close_items(closed, partners)
        _close_keys(closed, partners)
        return closed

    def _close_parts(self, schema: Schema, closed: Schema, partners: list[Schema]) -> None:
        """The schemas that this one combines. The branches of one choice are not partners of each other."""

        def partners_apart_from(parts: list[Any]) -> list[Schema]:
            excluded = set(map(id, parts))
            others = [part for part in self._parts(schema) if id(part) not in excluded]
            return _relevant([*partners, schema, *self._reachable(others)])

        for keyword in _ALTERNATIVES:
            if branches := _list(schema, keyword):
                shared = partners_apart_from(branches)
                closed[keyword] = [self._close(branch, shared) for branch in branches]
        if parts := _list(schema, "allOf"):
            closed["allOf"] = [self._close(part, partners_apart_from([part])) for part in parts]
        if isinstance(schema.get("$ref"), str):
            target = self._references.target_of(schema)
            closed["$ref"] = self._define(target, partners_apart_from([target]))

    def _close_values(self, closed: Schema, partners: list[Schema]) -> None:
        def close(value: Any, name: str | None) -> Any:
            theirs = [other for partner in partners for other in _value_schemas(partner, name)]
            return self._close(value, _relevant(self._reachable(theirs)))

        if properties := _map(closed, "properties"):
            closed["properties"] = {name: close(value, name) for name, value in properties.items()}
        if patterns := _map(closed, "patternProperties"):
            closed["patternProperties"] = {pattern: close(value, None) for pattern, value in patterns.items()}
        if "additionalProperties" in closed:
            closed["additionalProperties"] = close(closed["additionalProperties"], None)

    def _close_items(self, closed: Schema, partners: list[Schema]) -> None:
        theirs = [item for partner in partners for item in _item_schemas(partner)]
        shared = _relevant(self._reachable(theirs))
        for keyword in _ABOUT_ITEMS:
            if isinstance(closed.get(keyword), list):
                closed[keyword] = [self._close(item, shared) for item in closed[keyword]]
            elif keyword in closed:
                closed[keyword] = self._close(closed[keyword], shared)

    def _define(self, target: Any, partners: list[Schema]) -> str:
        key = (id(target), *sorted(map(id, partners)))
        if key not in self._names:
            self._names[key] = name = str(len(self._names))
            self._to_define.append((name, target, partners))
        return f"#/$defs/{self._names[key]}"

    def _parts(self, schema: Schema) -> list[Any]:
        parts = [part for keyword in ("allOf", *_ALTERNATIVES) for part in _list(schema, keyword)]
        if isinstance(schema.get("$ref"), str):
            parts.append(self._references.target_of(schema))
        return parts

    def _reachable(self, schemas: list[Any]) -> list[Schema]:
        """These schemas, their parts, and so on."""
        found: dict[int, Schema] = {}
        waiting = schemas[::-1]
        while waiting:
            schema = waiting.pop()
            if isinstance(schema, dict) and id(schema) not in found:
                found[id(schema)] = schema
                waiting += reversed(self._parts(schema))
        return list(found.values())


def _close_keys(closed: Schema, partners: list[Schema]) -> None:
    if closed.get("additionalProperties") is not None:
        return
    if not any(isinstance(closed.get(keyword), dict) for keyword in ("properties", "patternProperties")):
        return
    group = [closed, *partners]
    names = {name: True for schema in group for name in _declared_names(schema)}
    if any(_asks_for_other_keys(schema, closed, len(names)) for schema in group):
        return
    if isinstance(properties := closed.get("properties", {}), dict):
        closed["properties"] = names | properties
        _put_last(closed, "patternProperties")
        closed["additionalProperties"] = False


def _put_last(schema: Schema, keyword: str) -> None:
    """llguidance reads keywords in order, and `additionalProperties` sees only the patterns that are next to it."""
    if keyword in schema:
        schema[keyword] = schema.pop(keyword)


def _declared_names(schema: Schema) -> Iterator[str]:
    yield from _map(schema, "properties")
    yield from (name for name in _list(schema, "required") if isinstance(name, str))
    for value in (schema.get("const"), *_list(schema, "enum")):
        if isinstance(value, dict):
            yield from value


def _asks_for_other_keys(schema: Schema, closing: Schema, declared: int) -> bool:
    if schema.get("additionalProperties", False) is not False:
        return True
    if _map(schema, "patternProperties").keys() - _map(closing, "patternProperties").keys():
        return True
    least = schema.get("minProperties")
    return isinstance(least, int) and least > declared and not _map(closing, "patternProperties")


def _value_schemas(schema: Schema, name: str | None) -> list[Any]:
    """Those that may describe the value of this key, or with no name, of any key."""
    properties = _map(schema, "properties")
    by_pattern = list(_map(schema, "patternProperties").values())
    if name is None:
        return [*properties.values(), *by_pattern, schema.get("additionalProperties")]
    return [properties.get(name, schema.get("additionalProperties")), *by_pattern]


def _item_schemas(schema: Schema) -> Iterator[Any]:
    for keyword in _ABOUT_ITEMS:
        yield from _list(schema, keyword) or [schema.get(keyword)]


def _relevant(schemas: Iterable[Schema]) -> list[Schema]:
    """Those that say something of keys or items, each once."""
    keywords = (*_ABOUT_KEYS, *_ABOUT_ITEMS)
    return list({id(schema): schema for schema in schemas if any(each in schema for each in keywords)}.values())


def _list(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def _map(schema: Schema, keyword: str) -> Schema:
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}
