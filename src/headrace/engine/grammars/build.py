"""From a constraint to a grammar in llguidance's form. This may take any time, so it runs only in a trial."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher, StructTag, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from headrace.engine.grammars.closed_schema import close_objects
from headrace.engine.grammars.reply import ANSWER, ReplyGrammar
from headrace.engine.grammars.source import GrammarSource

# With no free whitespace a model cannot run on in it, and all between two values is forced.
_FIXED_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LAYOUT_OPTIONS = {*_FIXED_LAYOUT, "whitespace_pattern"}

# llguidance would follow forced text to its end, however far that is. `Matcher` does it within a bound.
_NO_FORCING = '%llguidance {"no_forcing": true}'

_LARK_START = re.compile(r"^[ \t]*(%llguidance\b|[?!]?start[ \t]*(\.-?\d+|\[[^\]\n]*\])?\s*:(?!:=))", re.MULTILINE)
_GBNF_WORD = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|#.*|[\w-]+')  # a text, a class, a comment or a name


def build_grammar(source: GrammarSource, added_ids: Mapping[str, int]) -> str:
    """Raises ValueError for a constraint that is wrong."""
    reply = ReplyGrammar(source, added_ids, lambda schema, strict: _schema(schema, None), lambda keyword, strict: None)
    grammars = [{"lark_grammar": f"{_NO_FORCING}\n{reply.text()}"}]
    if source.kind != "tools":
        grammars.append({"name": ANSWER, **_answer(source, added_ids)})
    return _to_json({"grammars": grammars})


def _answer(source: GrammarSource, added_ids: Mapping[str, int]) -> dict[str, Any]:
    text = source.text
    match source.kind:
        case "json":
            return {"json_schema": _schema(json.loads(text), source.whitespace_pattern)}
        case "json_object":
            return {"json_schema": _schema({"type": "object"}, source.whitespace_pattern)}
        case "choice":
            lark = "start: CHOICE\nCHOICE: " + " | ".join(map(_to_json, json.loads(text)))
        case "regex":
            lark = f"start: /{regex_to_lark(text)}/"
        case "structural_tag":
            lark = _structural_tag(json.loads(text), source.whitespace_pattern, added_ids)
        case _:
            lark = text if _LARK_START.search(text) else _from_gbnf(text)
    return {"lark_grammar": lark}


def _schema(schema: object, whitespace_pattern: str | None) -> dict[str, Any]:
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    options = schema.get("x-guidance", {})
    if not isinstance(options, dict):
        raise ValueError("x-guidance must be a JSON object")
    if whitespace_pattern:
        options = options | {"whitespace_pattern": whitespace_pattern}
    if not options.keys() & _LAYOUT_OPTIONS:
        options = options | _FIXED_LAYOUT
    if '"oneOf"' in json.dumps(schema):
        _check_as_written(schema)
    return close_objects(schema) | {"x-guidance": options}


def _check_as_written(schema: dict[str, Any]) -> None:
    """The branches of a `oneOf` have to exclude each other while they are open, or an answer could fit two."""
    if problem := LLMatcher.validate_grammar(_to_json({"grammars": [{"json_schema": schema}]})):
        raise ValueError(problem)


def _from_gbnf(text: str) -> str:
    # The converter calls the root `start`, and so cannot take another rule of that name.
    text = _GBNF_WORD.sub(lambda word: "rule-named-start" if word[0] == "start" else word[0], text)
    try:
        return str(gbnf_to_lark(text))
    except (RecursionError, MemoryError):
        raise
    except Exception as error:  # the converter has no class of its own for them
        raise ValueError(f"it has no Lark rule named start, and as GBNF it is wrong: {error}") from None


def _structural_tag(spec: object, whitespace_pattern: str | None, added_ids: Mapping[str, int]) -> str:
    """Free text, in which a trigger leads to one of the structures that begin with it."""
    match spec:
        case {"structures": [_, *_] as structures, "triggers": [*triggers]}:
            tags = [_structure(structure, triggers, whitespace_pattern) for structure in structures]
            return StructTag.to_grammar(tags, assume_special=any(trigger in added_ids for trigger in triggers))
    raise ValueError("only the form with structures and triggers is supported")


def _structure(structure: object, triggers: list[str], whitespace_pattern: str | None) -> StructTag:
    match structure:
        case {"begin": str(begin), "schema": dict(schema), "end": str(end)}:
            for trigger in triggers:
                if trigger and begin.startswith(trigger):
                    return StructTag(trigger=trigger, begin=begin, grammar=_schema(schema, whitespace_pattern), end=end)
    raise ValueError("each structure needs a schema, an end, and a begin that opens with a trigger")


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
