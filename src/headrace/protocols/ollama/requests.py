"""The bodies of /api/chat and /api/generate."""

import re
from typing import Any, ClassVar, Literal

import msgspec

from headrace.checks import check_integer
from headrace.errors import InvalidRequestError
from headrace.protocols.ollama.body import Body
from headrace.protocols.ollama.model import OllamaModel
from headrace.protocols.ollama.options import sampling_fields
from headrace.protocols.parsing import Unsupported
from headrace.sampling import RequestOutputKind, SamplingParams, StructuredOutputsParams

_NO_TIME = re.compile(r"[0.]+[a-zµ]*")
_MOST_ROOM = 1024


class Request(Body, kw_only=True):
    stream: bool = True
    options: dict[str, Any] = msgspec.field(default_factory=dict)
    format: Literal["json", ""] | dict[str, Any] = ""
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    keep_alive: float | str | None = None
    truncate: bool | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    @property
    def unloads(self) -> bool:
        return bool(_NO_TIME.fullmatch(str(self.keep_alive)))

    def sampling_params(self, model: OllamaModel) -> SamplingParams:
        check_integer("top_logprobs", self.top_logprobs, 0, model.llm.config.max_logprobs)
        constraint = None
        if isinstance(self.format, dict):
            constraint = StructuredOutputsParams(json=self.format)
        elif self.format:
            constraint = StructuredOutputsParams(json_object=True)
        return SamplingParams(
            **sampling_fields(self.options, model.options, model.llm.sampling_defaults),
            structured_outputs=constraint,
            logprobs=self.top_logprobs if self.logprobs else None,
            output_kind=RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY,
        )

    def template_variables(self, model: OllamaModel) -> dict[str, Any]:
        """A model that can think does, unless the request or the server says otherwise."""
        if "thinking" not in model.capabilities:
            if self.think:
                raise InvalidRequestError(f"{self.model!r} does not support thinking", "think")
            return {}
        if self.think is None:
            return {"enable_thinking": True, **(model.llm.config.default_chat_template_kwargs or {})}
        level = {"reasoning_effort": self.think} if isinstance(self.think, str) else {}
        return {"enable_thinking": bool(self.think), **level}


class ChatRequest(Request, kw_only=True):
    messages: list[dict[str, Any]] = msgspec.field(default_factory=list)
    tools: list[Any] = msgspec.field(default_factory=list)


class GenerateRequest(Request, kw_only=True):
    unsupported: ClassVar[Unsupported] = {"images": ([],), "suffix": ("",), "template": ("",)}

    prompt: str = ""
    system: str = ""
    raw: bool = False
    context: list[int] = msgspec.field(default_factory=list)


def answer_room(params: SamplingParams, context_length: int) -> int:
    """What a prompt that may be cut must leave free: unlike Ollama's, the context does not shift under an answer."""
    return max(1, min(params.max_tokens or _MOST_ROOM, _MOST_ROOM, context_length // 4))
