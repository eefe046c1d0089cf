"""The tools that a request offers, in OpenAI's form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.checks import check_count
from headrace.errors import InvalidRequestError
from headrace.limits import MAX_TOOLS
from headrace.text.constraints import constraint_text

_NO_PARAMETERS: dict[str, Any] = {"properties": {}}


@dataclass(frozen=True)
class ToolUse:
    tools: list[Any]  # as they were given, for the template
    schemas: dict[str, Mapping[str, Any]]  # of the functions that may be called, by name
    required: bool
    single_call: bool

    def grammar(self) -> str:
        """What the engine makes the grammar of a call from."""
        return constraint_text("tools", {"schemas": self.schemas, "single_call": self.single_call})


def read_tools(tools: object, choice: object, parallel: bool) -> ToolUse:
    if not isinstance(tools, list | tuple | None):
        raise InvalidRequestError("tools must be a list", "tools")
    given = list(tools or ())
    check_count("tools", given, MAX_TOOLS)
    schemas = dict(_function(tool, f"tools[{index}]") for index, tool in enumerate(given))
    match choice:
        case None | "auto" | "none":
            return ToolUse(given, {} if choice == "none" else schemas, False, not parallel)
        case "required" if schemas:
            return ToolUse(given, schemas, True, not parallel)
        case {"type": "function", "function": {"name": str(name)}} if name in schemas:
            return ToolUse(given, {name: schemas[name]}, True, True)
    raise InvalidRequestError(
        "tool_choice must be 'none', 'auto', 'required' (with tools) or name a function in tools", "tool_choice"
    )


def _function(tool: object, field: str) -> tuple[str, Mapping[str, Any]]:
    match tool:
        case {"function": {"name": str(name), **rest}} if name:
            if not name.isprintable() or '"' in name or "\\" in name:
                raise InvalidRequestError(f"{field}.function.name holds a quote or a control character", field)
            schema = rest.get("parameters") or _NO_PARAMETERS
            if not isinstance(schema, Mapping):
                raise InvalidRequestError(f"{field}.function.parameters must be a JSON schema", field)
            return name, dict(schema)
    raise InvalidRequestError(f'{field} must have the form {{"type": "function", "function": {{"name": ...}}}}', field)
