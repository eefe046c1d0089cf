"""The bodies of requests. A field's range is checked where it is used, mostly by `SamplingParams`."""

import math
from typing import Any, ClassVar, TypeVar

import msgspec

from headrace.errors import InvalidRequestError
from headrace.protocols.http import Exchange
from headrace.protocols.parsing import Unsupported, parse_request
from headrace.protocols.served_model import ServedModel
from headrace.sampling import RequestOutputKind, SamplingParams

_UNSUPPORTED: Unsupported = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "best_of": (1,),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "response_format": ({"type": "text"},),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "structural_tag": (),
    "structured_outputs": (),
    "thinking_token_budget": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SamplingFields(msgspec.Struct, kw_only=True):
    """The fields that go to `SamplingParams` as they are."""

    n: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None


class GenerationRequest(SamplingFields, kw_only=True):
    unsupported: ClassVar[Unsupported]

    model: str | None = None
    max_tokens: int | None = None
    logit_bias: dict[int, float] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None
    priority: int = 0

    def sampling_params(self, defaults: dict[str, Any], **own: Any) -> SamplingParams:
        """`own` holds the fields that the route works out. Whatever is None falls back on `defaults`."""
        fields = {name: getattr(self, name) for name in SamplingFields.__struct_fields__}
        fields["stop"] = self.stop or None
        fields["logit_bias"] = self.logit_bias and {token: _clamp(bias) for token, bias in self.logit_bias.items()}
        fields["output_kind"] = RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY
        return SamplingParams(**defaults | {name: value for name, value in (fields | own).items() if value is not None})


class ChatRequest(GenerationRequest, kw_only=True):
    unsupported: ClassVar[Unsupported] = {
        **_UNSUPPORTED,
        "audio": (),
        "chat_template": (),
        "documents": ([],),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "reasoning_effort": (),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "web_search_options": (),
    }

    messages: list[Any]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    add_special_tokens: bool = False


class CompletionRequest(GenerationRequest, kw_only=True):
    unsupported: ClassVar[Unsupported] = {**_UNSUPPORTED, "prompt_embeds": (), "suffix": ("",)}

    prompt: str | list[Any]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


R = TypeVar("R", bound=GenerationRequest)


def read_request(exchange: Exchange, request_type: type[R], model: ServedModel) -> R:
    # A web page can post other types to this machine without asking its browser first.
    if exchange.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise InvalidRequestError("the Content-Type header must be application/json")
    request = parse_request(exchange.body, request_type, request_type.unsupported)
    model.check_name(request.model)
    if request.stream_options and not request.stream:
        raise InvalidRequestError("stream_options needs stream to be true", "stream_options")
    if request.prompt_logprobs is not None and request.stream:
        raise InvalidRequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
    return request


def _clamp(bias: float) -> float:
    """Clients ban a token with any large negative number."""
    return bias if math.isnan(bias) else max(-100.0, min(bias, 100.0))
