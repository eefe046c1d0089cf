"""The tools that a request offers, in OpenAI's form, and the grammar of a call to them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.checks import check_count
from headrace.errors import InvalidRequestError
from headrace.limits import MAX_TOOLS
from headrace.text.grammar import JSON_LAYOUT

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ToolUse:
    tools: list[Any]  # as they were given, for the template
    schemas: dict[str, Mapping[str, Any]]  # of the functions that may be called, by name
    required: bool
    single_call: bool

    def grammar(self) -> str:
        """In Lark. Each schema stands alone, so that its `$ref`s keep their meaning."""
        calls = []
        for name, schema in self.schemas.items():
            head = f'{{"name": "{name}", "arguments": '
            arguments = {"type": "object", **schema, "x-guidance": JSON_LAYOUT}
            calls.append(f'{json.dumps(head, ensure_ascii=False)} %json {json.dumps(arguments)} "}}"')
        start = "call" if self.single_call else '"[" call (", " call)* "]"'
        return f"start: {start}\ncall: " + "\n  | ".join(calls)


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
            if not isinstance(schema := rest.get("parameters") or _NO_PARAMETERS, Mapping):
                raise InvalidRequestError(f"{field}.function.parameters must be a JSON schema", field)
            return name, schema
    raise InvalidRequestError(f'{field} must have the form {{"type": "function", "function": {{"name": ...}}}}', field)
