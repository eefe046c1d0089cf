"""From a request's constraint to a grammar that llguidance accepts. The library is imported on first use."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from headrace.checks import check_text
from headrace.errors import InvalidRequestError
from headrace.limits import MAX_CONSTRAINT_CHARACTERS
from headrace.sampling import StructuredOutputsParams
from headrace.text.bounded_json import load_json
from headrace.text.reply_format import ReplyFormat, Thinking

# With no free whitespace a model cannot run on in it, and all between two values is forced.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MESSAGE_CHARACTERS = 400


def build_grammar(constraint: StructuredOutputsParams, reply: ReplyFormat, added_ids: Mapping[str, int]) -> str:
    """Slow for a large constraint, but mostly without the GIL. Raises InvalidRequestError for a wrong one."""
    field = "tools" if reply.call_grammar else "structured_outputs"
    try:
        grammars = [_answer(constraint, added_ids) | {"name": "answer"}]
        if reasoning := _reasoning(reply, added_ids):
            grammars.insert(0, {"lark_grammar": reasoning})
        grammar = json.dumps({"grammars": grammars}, ensure_ascii=False)
        check_text("it", grammar)
        problem = _problem(grammar)
    except (ValueError, TypeError, RecursionError) as error:
        problem = str(error)
    if problem:
        problem = " ".join(problem[:_MESSAGE_CHARACTERS].split())
        raise InvalidRequestError(f"the output cannot be constrained to this {constraint.kind}: {problem}", field)
    return grammar


def _answer(constraint: StructuredOutputsParams, added_ids: Mapping[str, int]) -> dict[str, Any]:
    import llguidance

    value = getattr(constraint, constraint.kind)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
    if len(text) > MAX_CONSTRAINT_CHARACTERS:
        raise ValueError(f"it has {len(text):,} characters, and the limit is {MAX_CONSTRAINT_CHARACTERS:,}")
    if constraint.kind in ("json", "json_object"):
        schema = {"type": "object"} if constraint.json_object else load_json(text, "it")
        if not isinstance(schema, dict):
            raise ValueError("a schema must be a JSON object")
        pattern = None if constraint.disable_any_whitespace else constraint.whitespace_pattern
        return {"json_schema": schema | {"x-guidance": {"whitespace_pattern": pattern} if pattern else JSON_LAYOUT}}
    if constraint.kind == "choice":
        return {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(_literal, value))}
    if constraint.kind == "structural_tag":
        return {"lark_grammar": _structural_tag(load_json(text, "it"), added_ids)}
    if constraint.kind == "regex":
        return {"lark_grammar": f"start: /{llguidance.regex_to_lark(text)}/"}
    return {"lark_grammar": llguidance.grammar_from("grammar", text)}  # GBNF becomes Lark


def _structural_tag(spec: object, added_ids: Mapping[str, int]) -> str:
    """Free text, in which a trigger leads to one of the structures that begin with it."""
    from llguidance import StructTag

    match spec:
        case {"structures": [_, *_] as structures, "triggers": [*triggers]}:
            tags = []
            for structure in structures:
                match structure:
                    case {"begin": str(begin), "schema": dict(schema), "end": str(end)} if trigger := next(
                        filter(begin.startswith, triggers), None
                    ):
                        schema = schema | {"x-guidance": JSON_LAYOUT}
                        tags.append(StructTag(trigger=trigger, begin=begin, grammar=schema, end=end))
                    case _:
                        raise ValueError("each structure needs a schema, an end, and a begin that opens with a trigger")
            return StructTag.to_grammar(tags, assume_special=any(trigger in added_ids for trigger in triggers))
    raise ValueError("only the form with structures and triggers is supported")


def _reasoning(reply: ReplyFormat, added_ids: Mapping[str, int]) -> str | None:
    """A grammar that lets the model think freely before its answer."""
    if reply.think_tags is None or reply.thinking is Thinking.POSSIBLE:
        return None
    opening, closing = (f"<[{added_ids[tag]}]>" if tag in added_ids else _literal(tag) for tag in reply.think_tags)
    lazy = "" if reply.think_tags.closing in added_ids else "[lazy]"  # or the free text would run over the tag
    thought = "thought GAP" if reply.thinking is Thinking.BEGUN else f"({opening} thought GAP)?"
    return f"start: {thought} @answer\nthought{lazy}: /(?s:.*)/ {closing}\nGAP: /\\n{{0,2}}/"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


@lru_cache(maxsize=32)
def _problem(grammar: str) -> str:
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return messages[0] if failed else ""
