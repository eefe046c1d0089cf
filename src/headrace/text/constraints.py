"""A request's constraint in the form that the engine takes. It is only measured here; the engine reads it."""

import json

from msgspec.structs import replace

from headrace.checks import check_text
from headrace.engine.grammars.source import GrammarSource, cannot_constrain
from headrace.errors import InvalidRequestError
from headrace.limits import MAX_CONSTRAINT_CHARACTERS, MAX_TOOLS_CHARACTERS
from headrace.sampling import StructuredOutputsParams
from headrace.text.bounded_json import load_json
from headrace.text.reply_format import ReplyFormat, Thinking


def grammar_source(constraint: StructuredOutputsParams | None, reply: ReplyFormat) -> GrammarSource | None:
    """A reply that has to be a call has no content for `constraint` to bind."""
    rules = reply.rules
    is_free = constraint is None and not (rules and rules.required)
    if constraint is not None and not (rules and rules.required):
        text = constraint_text(constraint.kind, getattr(constraint, constraint.kind))
        strict = constraint.strict is not False
        source = GrammarSource(constraint.kind, text, _whitespace_pattern(constraint), calls=rules, strict=strict)
    elif reply.tools:
        source = GrammarSource("tools", "", calls=rules)
    else:
        return None
    if reply.thinking is Thinking.POSSIBLE and not is_free:
        return source
    return replace(source, think_tags=reply.think_tags, thinking_has_begun=reply.thinking is Thinking.BEGUN)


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
