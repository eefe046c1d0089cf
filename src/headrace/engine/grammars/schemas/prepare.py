"""From a schema as it is sent to one that llguidance takes. Whatever fits the result fits the original, but for the
keywords that are named as left out."""

from collections.abc import Callable
from functools import partial
from typing import Any

from headrace.engine.grammars.schemas.choices import require_tags, rewrite_one_of
from headrace.engine.grammars.schemas.closing import close_objects
from headrace.engine.grammars.schemas.document import Document, Mistake
from headrace.engine.grammars.schemas.keys import counts_free_keys, rewrite_key_counts, rewrite_keys
from headrace.engine.grammars.schemas.values import rewrite_array, rewrite_number, rewrite_string
from headrace.engine.grammars.schemas.vocabulary import (
    NEVER_ENFORCED,
    LeaveOut,
    Schema,
    problem_with,
    with_parts_changed,
)

# With no free whitespace a model cannot run on in it, and all between two values is forced.
_FIXED_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LAYOUT_OPTIONS = {*_FIXED_LAYOUT, "whitespace_pattern"}

# These can be too much for llguidance together with others, though it takes each alone.
_SUSPECTS = ("minProperties", "maxProperties", "multipleOf", "format", "maxLength", "minLength", "pattern", "allOf")
_CONTRADICTION = "Unsatisfiable"


class Schemas:
    """Prepares the schemas of one request. Its methods raise ValueError, in words for the user."""

    def __init__(self) -> None:
        self._left_out: set[str] = set()

    @property
    def unenforced(self) -> tuple[str, ...]:
        return tuple(sorted(self._left_out))

    def leave_out(self, keyword: str, strict: bool) -> None:
        if strict:
            raise ValueError(f"its `{keyword}` cannot be enforced: remove that, or set strict to false")
        self._left_out.add(keyword)

    def for_answer(self, schema: object, strict: bool, whitespace_pattern: str | None = None) -> Schema:
        if not isinstance(schema, dict):
            raise ValueError("a schema must be a JSON object")
        layout = _layout(schema, whitespace_pattern)
        prepared, _ = self._prepare(schema, strict, _refuse)
        return prepared | {"x-guidance": layout}  # if it has a problem, the compiler finds that again

    def for_tool(self, schema: Schema, strict: bool) -> Schema:
        """Unless it is strict, a mistake in a tool's schema fails nothing: the model may never call it."""
        if strict:
            return self.for_answer(schema, strict)
        prepared, is_taken = self._prepare(schema, strict, lambda keyword, _: self._left_out.add(keyword))
        if not is_taken:
            self._left_out |= _keywords(prepared) - {"type", "$defs"}
            prepared = {"type": "object"}
        return prepared | {"x-guidance": _FIXED_LAYOUT}

    def _prepare(self, schema: Schema, strict: bool, mistake: Mistake) -> tuple[Schema, bool]:
        """The schema, and whether llguidance takes it."""
        leave_out = partial(self.leave_out, strict=strict)
        document = Document(schema, mistake)
        whole = document.root | {"$defs": document.definitions}
        for part in _parts(whole):
            require_tags(part, document)
        rewritten = _everywhere(whole, lambda part: _rewrite(part, document, leave_out))
        prepared = _everywhere(close_objects(rewritten), lambda part: rewrite_key_counts(part, leave_out))
        if not strict and any(map(counts_free_keys, _parts(prepared))):
            leave_out("minProperties")
        problem = problem_with(prepared)
        if not problem or (_CONTRADICTION in problem and mistake is _refuse):
            return prepared, not problem
        present = _keywords(prepared)
        for keyword in _SUSPECTS:
            if keyword in present and not problem_with(fewer := _everywhere(prepared, partial(_without, keyword))):
                leave_out(keyword)
                return fewer, True
        return prepared, False


def _rewrite(schema: Schema, document: Document, leave_out: LeaveOut) -> Schema:
    """Only its own keywords, and not those of the schemas within it."""
    if schema.get("not") in (True, {}):
        return {"enum": []}
    for keyword in ("not", *NEVER_ENFORCED):
        if keyword in schema:
            leave_out(keyword)
            schema = _without(keyword, schema)
    if "oneOf" in schema:
        schema = rewrite_one_of(schema, document, leave_out)
    schema = rewrite_string(schema, leave_out)
    schema = rewrite_number(schema, leave_out)
    schema = rewrite_array(schema, document, leave_out)
    return rewrite_keys(schema, document, leave_out)


def _everywhere(root: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """Changes each schema, and then those within the result."""

    def visit(schema: Any) -> Any:
        return with_parts_changed(change(schema), visit) if isinstance(schema, dict) else schema

    changed: Schema = visit(root)
    if "$defs" in root:
        changed["$defs"] = {name: visit(definition) for name, definition in root["$defs"].items()}
    return changed


def _keywords(root: Schema) -> set[str]:
    return {keyword for part in _parts(root) for keyword in part}


def _parts(root: Schema) -> list[Schema]:
    found = []

    def note(schema: Schema) -> Schema:
        found.append(schema)
        return schema

    _everywhere(root, note)
    return found


def _without(keyword: str, schema: Schema) -> Schema:
    return {name: value for name, value in schema.items() if name != keyword}


def _refuse(keyword: str, problem: str) -> None:
    raise ValueError(problem)


def _layout(schema: Schema, whitespace_pattern: str | None) -> Schema:
    options = schema.get("x-guidance", {})
    if not isinstance(options, dict):
        raise ValueError("x-guidance must be a JSON object")
    if whitespace_pattern:
        options = options | {"whitespace_pattern": whitespace_pattern}
    return options if options.keys() & _LAYOUT_OPTIONS else options | _FIXED_LAYOUT
