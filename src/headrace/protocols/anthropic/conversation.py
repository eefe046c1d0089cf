"""A request, as the chat layer takes it."""

from headrace.chat.conversation import Conversation
from headrace.checks import check_count
from headrace.errors import InvalidRequestError
from headrace.limits import MAX_TOOLS
from headrace.protocols import Json
from headrace.protocols.anthropic.history import read_history
from headrace.protocols.anthropic.requests import CountRequest, ToolChoice

_EFFORT_BELOW_BUDGET = {4096: "low", 16_384: "medium"}  # a budget is a target, and templates take only an effort


def read_conversation(request: CountRequest) -> Conversation:
    messages = read_history(request.system, request.messages)
    continues = _is_prefill(messages)
    if continues and not messages[-1]["content"]:
        messages.pop()
        continues = False
    choice = request.tool_choice or ToolChoice("auto")
    return Conversation(
        messages,
        _tools(request.tools) or None,
        _tool_choice(choice),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        thinking=request.thinking.type != "disabled" if request.thinking else None,
        reasoning_effort=_effort(request),
        variables=request.chat_template_kwargs,
        add_generation_prompt=not continues,
        continue_final_message=continues,
        cache_salt=request.cache_salt,
    )


def _is_prefill(messages: list[Json]) -> bool:
    """Whether the client has written the start of the answer."""
    match messages:
        case [*_, {"role": "assistant", "tool_calls": []}]:
            return True
    return False


def _tools(tools: list[Json]) -> list[Json]:
    """Anthropic's own tools, such as web search, come with no schema. They are left out."""
    check_count("tools", tools, MAX_TOOLS)
    own = {position: tool for position, tool in enumerate(tools) if tool.get("type") in (None, "custom")}
    return [_function(tool, f"tools[{position}]") for position, tool in own.items()]


def _function(tool: Json, field: str) -> Json:
    if not isinstance(tool.get("name"), str) or not isinstance(tool.get("input_schema"), dict | None):
        raise InvalidRequestError(f"{field} must have a name, and a JSON schema as its input_schema", field)
    function = {
        "name": tool["name"],
        "description": tool.get("description"),
        "parameters": tool.get("input_schema"),
        "strict": tool.get("strict"),
    }
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def _tool_choice(choice: ToolChoice) -> str | Json:
    if choice.type == "tool":
        return {"type": "function", "function": {"name": choice.name}}
    return "required" if choice.type == "any" else choice.type


def _effort(request: CountRequest) -> str | None:
    effort = request.output_config.effort
    if effort:
        return "high" if effort in ("xhigh", "max") else effort  # templates know no more
    budget = request.thinking.budget_tokens if request.thinking else None
    if budget is None:
        return None
    return next((effort for bound, effort in _EFFORT_BELOW_BUDGET.items() if budget < bound), "high")
