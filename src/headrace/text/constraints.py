"""A request's constraint in the form that the engine takes. It is only measured here; the engine reads it."""

import json

from headrace.checks import check_text
from headrace.engine.grammars.source import GrammarSource, cannot_constrain
from headrace.errors import InvalidRequestError
from headrace.limits import MAX_CONSTRAINT_CHARACTERS, MAX_TOOLS_CHARACTERS
from headrace.sampling import StructuredOutputsParams
from headrace.text.bounded_json import load_json
from headrace.text.reply_format import ReplyFormat, Thinking


def grammar_source(constraint: StructuredOutputsParams | None, reply: ReplyFormat) -> GrammarSource | None:
    """A reply that has to be a call has no content for `constraint` to bind."""
    if reply.call_grammar:
        kind, text, whitespace_pattern = "tools", reply.call_grammar, None
    elif constraint is not None:
        kind = constraint.kind
        text = constraint_text(kind, getattr(constraint, kind))
        whitespace_pattern = _whitespace_pattern(constraint)
    else:
        return None
    think_tags = None if reply.thinking is Thinking.POSSIBLE else reply.think_tags
    return GrammarSource(kind, text, whitespace_pattern, think_tags, reply.thinking is Thinking.BEGUN)


def constraint_text(kind: str, value: object) -> str:
    """A string as it is, and anything else as JSON. Raises InvalidRequestError if that is too long."""
    field = "tools" if kind == "tools" else "structured_outputs"
    limit = MAX_TOOLS_CHARACTERS if kind == "tools" else MAX_CONSTRAINT_CHARACTERS
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
        check_text("it", text)
        if len(text) > limit:
            raise ValueError(f"it has {len(text):,} characters, and the limit is {limit:,}")
        if isinstance(value, str) and kind in ("json", "structural_tag"):
            load_json(text, "it")  # JSON within a string has the limits of any other
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidRequestError(cannot_constrain(kind, str(error)), field) from None
    return text


def _whitespace_pattern(constraint: StructuredOutputsParams) -> str | None:
    if constraint.disable_any_whitespace or not constraint.whitespace_pattern:
        return None
    return constraint_text("whitespace_pattern", constraint.whitespace_pattern)
