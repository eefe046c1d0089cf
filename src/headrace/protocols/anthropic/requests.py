"""The bodies of requests."""

from typing import Any, ClassVar, Literal

import msgspec

from headrace.errors import InvalidRequestError
from headrace.protocols import Json
from headrace.protocols.parsing import Unsupported
from headrace.protocols.turn import TurnRequest
from headrace.sampling import StructuredOutputsParams


class InputMessage(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Any]


class ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(msgspec.Struct):
    type: str  # all kinds but "disabled" let the model think
    budget_tokens: int | None = None


class OutputFormat(msgspec.Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(msgspec.Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class CountRequest(TurnRequest, kw_only=True):
    unsupported: ClassVar[Unsupported] = {**TurnRequest.unsupported, "container": (), "mcp_servers": ([],)}

    messages: list[InputMessage]
    system: str | list[Any] = ""
    tools: list[Json] = msgspec.field(default_factory=list)
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)


class MessagesRequest(CountRequest, kw_only=True):
    limit_field: ClassVar[str] = "max_tokens"
    format_field: ClassVar[str] = "output_config.format"

    max_tokens: int
    stop_sequences: list[str] | None = None
    output_format: OutputFormat | None = None  # the older place of `output_config.format`

    def __post_init__(self) -> None:
        if self.stop and self.stop_sequences:
            raise InvalidRequestError("give only one of stop_sequences and stop", "stop")
        self.stop = self.stop_sequences or self.stop

    def text_constraint(self) -> StructuredOutputsParams | None:
        output_format = self.output_config.format or self.output_format
        return StructuredOutputsParams(json=output_format.schema, strict=False) if output_format else None
