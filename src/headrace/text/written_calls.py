"""Tools, calls and results as plain text, for templates that would leave them out."""

import json
from typing import Any

from headrace.reply_syntax import CallSyntax, Pairs

RESULT_TAGS = ("<tool_response>", "</tool_response>")

_EXAMPLE = {"function": {"name": "tool_name", "arguments": {"parameter_name": "value"}}}


def describe_tools(tools: list[Any], syntax: CallSyntax) -> str:
    """For the system prompt. The example comes last: with words after it, small models repeat their calls."""
    shown = ("name", "description", "parameters")
    functions = [{key: tool["function"][key] for key in shown if tool["function"].get(key)} for tool in tools]
    lines = [
        "You can use these tools:",
        *map(_json, functions),
        "",
        "If you need no tool, answer as usual. To call one, reply with only this:",
        write_calls([_EXAMPLE], syntax),
    ]
    return "\n".join(lines)


def write_result(content: str) -> str:
    opening, closing = RESULT_TAGS
    return f"{opening}\n{content}\n{closing}"


def write_calls(calls: list[Any], syntax: CallSyntax) -> str:
    """As the model itself would."""
    written = [_call(call["function"], syntax) for call in calls]
    if syntax.separator:
        written = [syntax.separator.join(written)]
    opening = "" if syntax.unmarked else syntax.opening
    return syntax.gap.join(f"{opening}{syntax.lead.lstrip()}{each}{syntax.closing}" for each in written)


def _call(function: dict[str, Any], syntax: CallSyntax) -> str:
    given = function["arguments"]
    arguments = _members(given, syntax.pairs) if syntax.pairs else _json(given)
    return f"{syntax.before_name}{function['name']}{syntax.after_name}{arguments}{syntax.after_arguments}"


def _members(members: dict[str, Any], pairs: Pairs) -> str:
    return pairs.separator.join(
        f"{pairs.before_key}{key}{pairs.after_key}{_value(value, pairs)}{pairs.after_value}"
        for key, value in members.items()
    )


def _value(value: object, pairs: Pairs) -> str:
    match pairs.values, value:
        case "bare" | "quoted", str():
            return f"{pairs.quote}{value}{pairs.quote}"
        case "quoted", dict(members):
            return f"{{{_members(members, pairs)}}}"
        case "quoted", list(items):
            return f"[{pairs.separator.join(_value(item, pairs) for item in items)}]"
        case "python", bool() | None:
            return repr(value)
    return _json(value)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
