"""From a constraint to a grammar in llguidance's form. This may take any time, so it runs only in a trial."""

import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from llguidance import StructTag, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from headrace.engine.grammars.lark import quoted
from headrace.engine.grammars.reply import ANSWER, ReplyGrammar
from headrace.engine.grammars.schemas.prepare import Schemas
from headrace.engine.grammars.source import GrammarSource

Prepare = Callable[[object], dict[str, Any]]  # from a schema to what llguidance takes

# llguidance would follow forced text to its end, however far that is. `Matcher` does it within a bound.
_NO_FORCING = '%llguidance {"no_forcing": true}'

_LARK_START = re.compile(r"^[ \t]*(%llguidance\b|[?!]?start[ \t]*(\.-?\d+|\[[^\]\n]*\])?\s*:(?!:=))", re.MULTILINE)
_GBNF_WORD = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|#.*|[\w-]+')  # a text, a class, a comment or a name


class Grammar(NamedTuple):
    text: str
    unenforced: tuple[str, ...]  # the keywords of its schemas that it leaves out


def build_grammar(source: GrammarSource, added_ids: Mapping[str, int]) -> Grammar:
    """Raises ValueError for a constraint that is wrong."""
    schemas = Schemas()
    reply = ReplyGrammar(source, added_ids, schemas.for_tool, schemas.leave_out)
    grammars = [{"lark_grammar": f"{_NO_FORCING}\n{reply.text()}"}]
    if source.kind != "tools":
        prepare = partial(schemas.for_answer, strict=source.strict, whitespace_pattern=source.whitespace_pattern)
        grammars.append({"name": ANSWER, **_answer(source, prepare, added_ids)})
    return Grammar(quoted({"grammars": grammars}), schemas.unenforced)


def _answer(source: GrammarSource, prepare: Prepare, added_ids: Mapping[str, int]) -> dict[str, Any]:
    text = source.text
    match source.kind:
        case "json":
            return {"json_schema": prepare(json.loads(text))}
        case "json_object":
            return {"json_schema": prepare({"type": "object"})}
        case "choice":
            lark = "start: CHOICE\nCHOICE: " + " | ".join(map(quoted, json.loads(text)))
        case "regex":
            lark = f"start: /{regex_to_lark(text)}/"
        case "structural_tag":
            lark = _structural_tag(json.loads(text), prepare, added_ids)
        case _:
            lark = text if _LARK_START.search(text) else _from_gbnf(text)
    return {"lark_grammar": lark}


def _from_gbnf(text: str) -> str:
    # The converter calls the root `start`, and so cannot take another rule of that name.
    text = _GBNF_WORD.sub(lambda word: "rule-named-start" if word[0] == "start" else word[0], text)
    try:
        return str(gbnf_to_lark(text))
    except (RecursionError, MemoryError):
        raise
    except Exception as error:  # the converter has no class of its own for them
        raise ValueError(f"it has no Lark rule named start, and as GBNF it is wrong: {error}") from None


def _structural_tag(spec: object, prepare: Prepare, added_ids: Mapping[str, int]) -> str:
    """Free text, in which a trigger leads to one of the structures that begin with it."""
    match spec:
        case {"structures": [_, *_] as structures, "triggers": [*triggers]}:
            tags = [_structure(structure, triggers, prepare) for structure in structures]
            return StructTag.to_grammar(tags, assume_special=any(trigger in added_ids for trigger in triggers))
    raise ValueError("only the form with structures and triggers is supported")


def _structure(structure: object, triggers: list[str], prepare: Prepare) -> StructTag:
    match structure:
        case {"begin": str(begin), "schema": dict(schema), "end": str(end)}:
            for trigger in triggers:
                if trigger and begin.startswith(trigger):
                    return StructTag(trigger=trigger, begin=begin, grammar=prepare(schema), end=end)
    raise ValueError("each structure needs a schema, an end, and a begin that opens with a trigger")
