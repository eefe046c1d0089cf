"""What Responses and Messages share: a request for one turn of a chat, and the running of it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import ClassVar

import msgspec

from headrace.chat.reply import Reply
from headrace.checks import check_integer
from headrace.errors import InvalidRequestError
from headrace.inputs.prompts import Prompt
from headrace.llm.async_llm import AsyncLLM
from headrace.protocols import Json
from headrace.protocols.http import Exchange
from headrace.protocols.parsing import ADAPTER_FIELDS, Unsupported
from headrace.protocols.sampling_fields import SamplingFields
from headrace.sampling import RequestOutputKind, SamplingParams, StructuredOutputsParams


class TurnRequest(SamplingFields, kw_only=True):
    unsupported: ClassVar[Unsupported] = {
        **ADAPTER_FIELDS,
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
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)
    structured_outputs: StructuredOutputsParams | None = None

    def text_constraint(self) -> StructuredOutputsParams | None:
        """What the field `format_field` asks for."""
        raise NotImplementedError

    def sampling_params(self, llm: AsyncLLM) -> SamplingParams:
        limit = getattr(self, self.limit_field)
        if limit is not None:
            limit = min(limit, llm.info.max_model_len)  # agents ask for 32,000, whatever the context
            check_integer(self.limit_field, limit, 1)
        kind = RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY
        return self.params_with(llm, None, max_tokens=limit, structured_outputs=self._constraint(), output_kind=kind)

    def _constraint(self) -> StructuredOutputsParams | None:
        own = self.text_constraint()
        if self.structured_outputs is None:
            return own
        if own:
            raise InvalidRequestError(f"give only one of {self.format_field} and structured_outputs", self.format_field)
        return msgspec.structs.replace(self.structured_outputs, strict=bool(self.structured_outputs.strict))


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
