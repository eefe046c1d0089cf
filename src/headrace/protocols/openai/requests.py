"""The bodies of requests. A field's range is checked where it is used, mostly by `SamplingParams`."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec

from headrace.chat.conversation import Conversation
from headrace.errors import InvalidRequestError
from headrace.inputs.truncation import Truncation
from headrace.llm.async_llm import AsyncLLM
from headrace.protocols.openai.constraints import ConstrainedRequest
from headrace.protocols.parsing import Unsupported
from headrace.sampling import RequestOutputKind, SamplingParams

_UNSUPPORTED: Unsupported = {
    "best_of": (1,),
    "ec_transfer_params": ({},),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "lora": ([],),  # llama.cpp's way to choose an adapter, and then SGLang's: dropped, they would get the base
    "lora_path": ("",),
    "prompt_logprob_start": (0,),
    "prompt_logprob_token_ids": ([],),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "thinking_token_budget": (-1,),
    "trace_decode_token_ids": ([],),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Reasoning(msgspec.Struct):
    effort: str | None = None


class GenerationRequest(ConstrainedRequest, kw_only=True):
    n: int | None = None
    max_tokens: int | None = None
    logprob_token_ids: list[int] | None = None
    prompt_logprobs: int | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None
    request_id: Annotated[str, msgspec.Meta(max_length=256)] = ""  # every chunk repeats it
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"

    def include_usage(self) -> None:
        """In every chunk of a stream, whatever the client asked for."""
        if self.stream:
            self.stream_options = StreamOptions(include_usage=True, continuous_usage_stats=True)

    def truncation(self, max_tokens: int | None) -> Truncation | None:
        if self.truncate_prompt_tokens is None:
            return None
        return Truncation(self.truncate_prompt_tokens, self.truncation_side, max_tokens or 1)

    def sampling_params(self, llm: AsyncLLM, default_max_tokens: int | None, **own: Any) -> SamplingParams:
        """`own` holds the fields that the route works out. Whatever is None falls back on the model's defaults."""
        if self.stream_options and not self.stream:
            raise InvalidRequestError("stream_options needs stream to be true", "stream_options")
        if self.stream:
            if self.prompt_logprobs:
                raise InvalidRequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
            self.prompt_logprobs = None  # vLLM lets 0 pass
        fields: dict[str, Any] = {
            "n": self.n,
            "logprob_token_ids": self.logprob_token_ids,
            "prompt_logprobs": self.prompt_logprobs,
            "output_kind": RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY,
        }
        _, fields["structured_outputs"] = self.constraint()
        return self.params_with(llm, default_max_tokens, **fields | own)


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
        "moderation": (),
        "return_prompt_text": (False,),
        "verbosity": ("medium",),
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
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning: Reasoning | None = None  # Ollama's spelling of it
    include_reasoning: bool = True

    def conversation(self) -> Conversation:
        effort = self.reasoning_effort or (self.reasoning.effort if self.reasoning else None)
        return Conversation(
            self.messages,
            self.tools,
            self.tool_choice,
            self.parallel_tool_calls,
            thinking=effort != "none" if effort else None,
            reasoning_effort=effort,
            variables=self.chat_template_kwargs or {},
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            add_special_tokens=self.add_special_tokens,
            cache_salt=self.cache_salt,
        )


class CompletionRequest(GenerationRequest, kw_only=True):
    unsupported: ClassVar[Unsupported] = {**_UNSUPPORTED, "prompt_embeds": (), "suffix": ("",)}

    prompt: str | list[str | int | list[int]]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True
