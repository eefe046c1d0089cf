"""A request's tools, each as a function that the model can call."""

from typing import NamedTuple

from headrace.checks import check_count
from headrace.errors import InvalidRequestError
from headrace.limits import MAX_NAMESPACE_LENGTH, MAX_TOOLS
from headrace.protocols import Json

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Tool(NamedTuple):
    name: str
    namespace: str | None
    is_custom: bool  # it takes free text, which the model gives as the one argument `input`
    has_grammar: bool  # for that text; the model is shown it, and is not held to it
    function: Json


def shown_name(named: Json) -> str:
    """The model's one name for the `name` and `namespace` of a tool, a call or a choice."""
    namespace = named.get("namespace")
    return f"{namespace}__{named['name']}" if namespace else named["name"]


def read_tools(tools: list[Json]) -> dict[str, Tool]:
    """By their shown names. Those that OpenAI itself would run, such as web search, are left out."""
    check_count("tools", tools, MAX_TOOLS)
    found: dict[str, Tool] = {}
    for position, given in enumerate(tools):
        field = f"tools[{position}]"
        for member in _members(given, field):
            if member.get("type", "function") not in ("function", "custom"):
                continue
            tool = _tool(member, field)
            name = tool.function["name"]
            if found.setdefault(name, tool).namespace != tool.namespace:
                raise InvalidRequestError(f"{field} and an earlier tool would both be named {name[:100]!r}", field)
            check_count("tools", found, MAX_TOOLS)
    return found


def read_choice(choice: str | Json, tools: dict[str, Tool]) -> tuple[list[Json], str | Json]:
    """The tools to offer and the choice among them, in the chat layer's form."""
    names = list(tools)
    match choice:
        case str():
            chosen: str | Json = choice
        case {"type": "function" | "custom", "name": str()}:
            chosen = {"type": "function", "function": {"name": shown_name(choice)}}
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(entries)}:
            chosen = mode
            allowed = {shown_name(entry) for entry in entries if _is_named(entry)}
            names = [name for name in names if name in allowed]
        case _:
            raise InvalidRequestError(
                "tool_choice must be 'none', 'auto', 'required', a function, a custom tool or allowed_tools",
                "tool_choice",
            )
    return [{"type": "function", "function": tools[name].function} for name in names], chosen


def _members(tool: Json, field: str) -> list[Json]:
    if tool.get("type") != "namespace":
        return [tool | {"namespace": None}]
    match tool:
        case {"name": str(namespace), "tools": list(members)} if len(namespace) <= MAX_NAMESPACE_LENGTH:
            check_count(f"{field}.tools", members, MAX_TOOLS)
            if all(isinstance(member, dict) for member in members):
                return [member | {"namespace": namespace} for member in members]
    raise InvalidRequestError(
        f"{field} must have a name of at most {MAX_NAMESPACE_LENGTH} characters, and a list of tools", field
    )


def _tool(given: Json, field: str) -> Tool:
    if not _is_named(given):
        raise InvalidRequestError(f'{field} must have the form {{"type": "function", "name": ...}}', field)
    is_custom = given.get("type") == "custom"
    description = given.get("description")
    grammar = _grammar(given)
    if grammar:
        description = f"{description}\n{grammar}" if description else grammar
    function = {
        "name": shown_name(given),
        "description": description,
        "parameters": _FREE_TEXT if is_custom else given.get("parameters"),
        "strict": given.get("strict"),
    }
    function = {key: value for key, value in function.items() if value is not None}
    return Tool(given["name"], given["namespace"], is_custom, bool(grammar), function)


def _grammar(tool: Json) -> str | None:
    match tool:
        case {"type": "custom", "format": {"syntax": str(syntax), "definition": str(definition)}}:
            return f"The input follows this {syntax} grammar:\n{definition}"
    return None


def _is_named(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("name"), str)
