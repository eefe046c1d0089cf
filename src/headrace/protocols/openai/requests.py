"""The bodies of requests. A field's range is checked where it is used, mostly by `SamplingParams`."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec

from headrace.chat.conversation import Conversation
from headrace.errors import InvalidRequestError
from headrace.inputs.truncation import Truncation
from headrace.llm.async_llm import AsyncLLM
from headrace.protocols.meanings import means
from headrace.protocols.openai.constraints import ConstrainedRequest
from headrace.protocols.parsing import ADAPTER_FIELDS, Unsupported
from headrace.sampling import RequestOutputKind, SamplingParams

_UNSUPPORTED: Unsupported = {
    **ADAPTER_FIELDS,
    "best_of": (1,),
    "ec_transfer_params": ({},),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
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
    n: Annotated[int | None, means("How many choices to write")] = None
    max_tokens: Annotated[int | None, means("By default 16, or in a chat the rest of the context")] = None
    logprob_token_ids: Annotated[list[int] | None, means("Report these in place of the likeliest")] = None
    prompt_logprobs: Annotated[int | None, means("Score the prompt, with this many alternatives")] = None
    stream: Annotated[bool, means("Send the answer as it comes")] = False
    stream_options: Annotated[StreamOptions | None, means("`include_usage`, `continuous_usage_stats`")] = None
    cache_salt: Annotated[str | None, means("Only requests with the same key and salt share a cache")] = None
    request_id: Annotated[str, msgspec.Meta(max_length=256), means("The reply's `id`, after its prefix")] = ""
    truncate_prompt_tokens: Annotated[int | None, means("Keep this many; -1 keeps what fits")] = None
    truncation_side: Annotated[Literal["left", "right"], means("The side that is cut")] = "left"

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

    messages: Annotated[list[Any], means("Each `content` is a string or a list of text parts")]
    max_completion_tokens: Annotated[int | None, means("Wins over `max_tokens`")] = None
    logprobs: Annotated[bool, means("Report each token's log probability")] = False
    top_logprobs: Annotated[int, means("With this many alternatives")] = 0
    add_generation_prompt: Annotated[bool, means("Open a new turn for the answer")] = True
    continue_final_message: Annotated[bool, means("Extend the last turn; needs `add_generation_prompt` off")] = False
    chat_template_kwargs: Annotated[dict[str, Any] | None, means("More variables for the template")] = None
    add_special_tokens: Annotated[bool, means("Add BOS, if the model uses one and the text lacks it")] = False
    tools: Annotated[list[Any] | None, means("Functions that the model may call")] = None
    tool_choice: Annotated[str | dict[str, Any] | None, means("`auto`, `required`, `none` or a function")] = None
    parallel_tool_calls: Annotated[bool, means("False ends the reply after its first call")] = True
    reasoning_effort: Annotated[str | None, means("Goes to the template; `none` turns thinking off")] = None
    reasoning: Annotated[Reasoning | None, means("Ollama's spelling of that, with an `effort`")] = None
    include_reasoning: Annotated[bool, means("False leaves the thought out of the reply")] = True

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

    prompt: Annotated[str | list[str | int | list[int]], means("A text, ids, or a list of either")]
    echo: Annotated[bool, means("Repeat the prompt and its logprobs; allows `max_tokens: 0`")] = False
    logprobs: Annotated[int | None, means("Report log probabilities, with this many alternatives")] = None
    add_special_tokens: Annotated[bool, means("Add BOS to a text, if the model uses one and it lacks it")] = True
