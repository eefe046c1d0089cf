"""What Responses and Messages share: a request for one turn of a chat, and the running of it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, ClassVar

from msgspec.structs import replace

from headrace.chat.reply import Reply
from headrace.checks import check_integer
from headrace.errors import InvalidRequestError
from headrace.inputs.prompts import Prompt
from headrace.llm.async_llm import AsyncLLM
from headrace.protocols.body import ModelRequest
from headrace.protocols.http import Exchange
from headrace.protocols.parsing import Unsupported
from headrace.sampling import RepetitionDetectionParams, RequestOutputKind, SamplingParams, StructuredOutputsParams

Json = dict[str, Any]


class TurnSampling(ModelRequest, kw_only=True):
    """The fields that go to `SamplingParams` as they are. Most are vLLM's additions to these APIs."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repetition_detection: RepetitionDetectionParams | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[int, float] | None = None
    bad_words: list[str] | None = None
    allowed_token_ids: list[int] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None


_PASSED_ON = [name for name in TurnSampling.__struct_fields__ if name not in ModelRequest.__struct_fields__]


class TurnRequest(TurnSampling, kw_only=True):
    unsupported: ClassVar[Unsupported] = {
        "chat_template": (),
        "kv_transfer_params": ({},),
        "n": (1,),
        "response_format": ({"type": "text"},),
        "thinking_token_budget": (-1,),
        "truncate_prompt_tokens": (),
        "vllm_xargs": ({},),
    }
    limit_field: ClassVar[str]  # the protocol's name for the most tokens of an answer
    format_field: ClassVar[str]  # and for the form of its text

    stream: bool = False
    cache_salt: str | None = None
    chat_template_kwargs: Json = {}  # noqa: RUF012 - msgspec copies it

    def text_constraint(self) -> StructuredOutputsParams | None:
        """What the field `format_field` asks for."""
        raise NotImplementedError

    def sampling_params(self, llm: AsyncLLM) -> SamplingParams:
        """Whatever is not given falls back on the model's defaults."""
        fields = {name: getattr(self, name) for name in _PASSED_ON}
        fields["stop"] = self.stop or None
        fields["output_kind"] = RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY
        limit = getattr(self, self.limit_field)
        if limit is not None:
            fields["max_tokens"] = min(limit, llm.info.max_model_len)  # agents ask for 32,000, whatever the context
            check_integer(self.limit_field, fields["max_tokens"], 1)
        constraint = self.text_constraint()
        if constraint and self.structured_outputs:
            raise InvalidRequestError(f"give only one of {self.format_field} and structured_outputs", self.format_field)
        if self.structured_outputs:
            constraint = replace(self.structured_outputs, strict=bool(self.structured_outputs.strict))
        fields["structured_outputs"] = constraint

        given = {name: value for name, value in fields.items() if value is not None}
        defaults: Json = {"max_tokens": None}
        defaults |= llm.sampling_defaults | llm.modelfile.sampling_defaults
        return SamplingParams(**defaults | given)


@asynccontextmanager
async def admitted_reply(
    exchange: Exchange, llm: AsyncLLM, request: TurnRequest, prompt: Prompt, params: SamplingParams
) -> AsyncIterator[Reply]:
    """The block begins once the engine has taken the request, so a refusal still sets the status."""
    try:
        with await Reply.start(llm, prompt, params, request.priority) as reply:
            await reply.admitted()
            exchange.report_unenforced(reply.unenforced)
            yield reply
    except InvalidRequestError as error:
        if error.param == "structured_outputs" and not request.structured_outputs:
            error.param = request.format_field
        raise
