"""The bodies of /api/chat and /api/generate."""

from typing import Any, ClassVar, Literal

import msgspec

from headrace.chat.conversation import Conversation
from headrace.checks import check_integer
from headrace.errors import InvalidRequestError
from headrace.protocols.ollama.body import Body
from headrace.protocols.ollama.model import OllamaModel
from headrace.protocols.parsing import Unsupported
from headrace.sampling import RequestOutputKind, SamplingParams, StructuredOutputsParams
from headrace.settings.ollama_options import DEFAULT_PENALTY_WINDOW, sampling_fields

_OLLAMAS_DEFAULTS: dict[str, Any] = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.9,
    "max_tokens": None,
    "penalty_window": DEFAULT_PENALTY_WINDOW,
}
_MOST_ROOM = 1024


class Request(Body, kw_only=True):
    unsupported: ClassVar[Unsupported] = {"_debug_render_only": (False,)}

    stream: bool = True
    options: dict[str, Any] = msgspec.field(default_factory=dict)
    format: Literal["json", ""] | dict[str, Any] = ""
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    truncate: bool | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    cache_salt: str | None = None

    @property
    def salt(self) -> str | None:
        """Ollama's own clients cannot add a field to a request, but they can add one to its options."""
        in_options: str | None = self.options.get("cache_salt")
        if self.cache_salt is None:
            return in_options
        if in_options not in (None, self.cache_salt):
            raise InvalidRequestError("cache_salt and options.cache_salt differ", "cache_salt")
        return self.cache_salt

    def all_options(self, model: OllamaModel) -> dict[str, Any]:
        given = {name: value for name, value in self.options.items() if value is not None}
        return model.llm.modelfile.options | given

    def sampling_params(self, model: OllamaModel) -> SamplingParams:
        """The request's options come first, then the Modelfile's, then the checkpoint's settings, then Ollama's."""
        check_integer("top_logprobs", self.top_logprobs, 0, model.llm.config.max_logprobs)
        fields = _OLLAMAS_DEFAULTS | model.llm.sampling_defaults | sampling_fields(self.all_options(model))
        return SamplingParams(
            **fields,
            structured_outputs=self._constraint(),
            logprobs=self.top_logprobs if self.logprobs else None,
            output_kind=RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY,
        )

    def _constraint(self) -> StructuredOutputsParams | None:
        if isinstance(self.format, dict):
            return StructuredOutputsParams(json=self.format, strict=False)
        return StructuredOutputsParams(json_object=True) if self.format else None

    def conversation(self, model: OllamaModel, messages: list[Any]) -> Conversation:
        """`messages` open with the Modelfile's. A model that can think does, unless it is told otherwise."""
        conversation = Conversation(messages, cache_salt=self.salt, is_opened=True)
        if "thinking" not in model.capabilities:
            if self.think:
                raise InvalidRequestError(f"{self.model!r} does not support thinking", "think")
        elif self.think is None:
            conversation.variables = {"enable_thinking": True, **(model.llm.config.default_chat_template_kwargs or {})}
        else:
            conversation.thinking = bool(self.think)
            conversation.reasoning_effort = self.think if isinstance(self.think, str) else None
        return conversation


class ChatRequest(Request, kw_only=True):
    messages: list[dict[str, Any]] = msgspec.field(default_factory=list)
    tools: list[Any] = msgspec.field(default_factory=list)


class GenerateRequest(Request, kw_only=True):
    unsupported: ClassVar[Unsupported] = {**Request.unsupported, "images": ([],), "suffix": ("",), "template": ("",)}

    prompt: str = ""
    system: str = ""
    raw: bool = False
    context: list[int] = msgspec.field(default_factory=list)


def answer_room(params: SamplingParams, context_length: int) -> int:
    """What a prompt that has to be cut must leave free: unlike Ollama's, the context does not shift under an answer."""
    return max(1, min(params.max_tokens or _MOST_ROOM, _MOST_ROOM, context_length // 4))
