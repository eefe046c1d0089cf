"""The tools that a request offers, in OpenAI's form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from headrace.checks import check_count
from headrace.errors import InvalidRequestError
from headrace.limits import MAX_TOOLS
from headrace.schema_branches import Schema

_NO_PARAMETERS: Schema = {"properties": {}}


class Function(NamedTuple):
    parameters: Schema
    strict: bool


@dataclass(frozen=True)
class ToolUse:
    tools: list[Any]  # as they were given, for the template
    callable: dict[str, Function]  # by name
    required: bool
    single_call: bool


def read_tools(tools: object, choice: object, parallel: bool) -> ToolUse:
    if not isinstance(tools, list | tuple | None):
        raise InvalidRequestError("tools must be a list", "tools")
    given = list(tools or ())
    check_count("tools", given, MAX_TOOLS)
    functions = dict(_function(tool, f"tools[{index}]") for index, tool in enumerate(given))
    match choice:
        case None | "auto":
            return ToolUse(given, functions, required=False, single_call=not parallel)
        case "none":
            return ToolUse(given, {}, required=False, single_call=False)
        case "required" if functions:
            return ToolUse(given, functions, required=True, single_call=not parallel)
        case {"type": "function", "function": {"name": str(name)}} if name in functions:
            return ToolUse(given, {name: functions[name]}, required=True, single_call=True)
    raise InvalidRequestError(
        "tool_choice must be 'none', 'auto', 'required' (with tools) or name a function in tools", "tool_choice"
    )


def _function(tool: object, field: str) -> tuple[str, Function]:
    match tool:
        case {"function": {"name": str(name), **rest}} if name:
            if not name.isprintable() or '"' in name or "\\" in name:
                raise InvalidRequestError(f"{field}.function.name holds a quote or a control character", field)
            schema = rest.get("parameters") or _NO_PARAMETERS
            if not isinstance(schema, Mapping):
                raise InvalidRequestError(f"{field}.function.parameters must be a JSON schema", field)
            return name, Function(dict(schema), rest.get("strict") is True)
    raise InvalidRequestError(f'{field} must have the form {{"type": "function", "function": {{"name": ...}}}}', field)
