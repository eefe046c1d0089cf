"""The body of a request."""

from typing import Any, ClassVar, Literal

import msgspec

from headrace.errors import InvalidRequestError
from headrace.protocols import Json
from headrace.protocols.parsing import Unsupported
from headrace.protocols.turn import TurnRequest
from headrace.sampling import StructuredOutputsParams

_LOGPROBS = "message.output_text.logprobs"


class TextFormat(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class TextConfig(msgspec.Struct):
    format: TextFormat | None = None
    verbosity: str | None = None


class ReasoningConfig(msgspec.Struct):
    effort: str | None = None


class ResponsesRequest(TurnRequest, kw_only=True):
    unsupported: ClassVar[Unsupported] = {
        **TurnRequest.unsupported,
        "background": (False,),
        "conversation": (),
        "max_tokens": (),
        "moderation": (),
        "previous_input_messages": ([],),
        "prompt": (),
        "top_logprobs": (0,),
    }
    limit_field: ClassVar[str] = "max_output_tokens"
    format_field: ClassVar[str] = "text.format"

    input: str | list[Any] = msgspec.field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    tools: list[Json] = msgspec.field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = msgspec.field(default_factory=TextConfig)
    reasoning: ReasoningConfig = msgspec.field(default_factory=ReasoningConfig)
    truncation: Literal["disabled", "auto"] = "disabled"
    include: list[str] = msgspec.field(default_factory=list)
    metadata: Json = msgspec.field(default_factory=dict)

    def check_supported(self) -> None:
        """What `unsupported` cannot say, as it lies within a field."""
        if self.text.verbosity not in (None, "medium"):
            raise InvalidRequestError("text.verbosity is not supported", "text.verbosity")
        if _LOGPROBS in self.include:
            raise InvalidRequestError(f"include: {_LOGPROBS} is not supported; use /v1/chat/completions", "include")

    def text_constraint(self) -> StructuredOutputsParams | None:
        text_format = self.text.format
        if text_format is None or text_format.type == "text":
            return None
        if text_format.type == "json_object":
            return StructuredOutputsParams(json_object=True)
        if text_format.schema is None:
            raise InvalidRequestError("text.format.schema is missing", "text.format.schema")
        return StructuredOutputsParams(json=text_format.schema, strict=bool(text_format.strict))
