"""POST /worker_generate, /worker_generate_stream and /count_token"""

import secrets
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from headrace.checks import check_integer
from headrace.delivery.mailbox import Mailbox
from headrace.limits import LOWEST_TOP_P
from headrace.outputs import RequestOutput
from headrace.protocols import Json
from headrace.protocols.fastchat.conversation import read_chat
from headrace.protocols.http import Exchange, StreamFormat
from headrace.protocols.parsing import ADAPTER_FIELDS, Unsupported, convert_fields, parse_body
from headrace.registry import Model, Registry
from headrace.sampling import RequestOutputKind, SamplingParams

FRAMES = StreamFormat(b"application/octet-stream", b"", b"\0")
_DEFAULT_MAX_TOKENS = 256
_UNSUPPORTED: Unsupported = {
    **ADAPTER_FIELDS,
    "best_of": (1,),
    "images": ([],),
    "logprobs": (),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "use_beam_search": (False,),
}


class PromptRequest(msgspec.Struct, kw_only=True):
    prompt: str
    model: str | None = None
    cache_salt: str | None = None


class GenerateRequest(PromptRequest, kw_only=True):
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    max_new_tokens: int | None = None
    stop: str | list[str] = ""
    stop_token_ids: list[int] | None = None
    echo: bool = True

    def sampling_params(self, defaults: Mapping[str, Any], kind: RequestOutputKind) -> SamplingParams:
        if self.max_new_tokens is not None:
            check_integer("max_new_tokens", self.max_new_tokens, 1)
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        fields = {
            "temperature": self.temperature,
            "top_p": LOWEST_TOP_P if self.top_p == 0 else self.top_p,
            "top_k": self.top_k,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repetition_penalty": self.repetition_penalty,
            "max_tokens": self.max_new_tokens,
            "stop": [stop for stop in stops if stop] or None,
            "stop_token_ids": self.stop_token_ids,
            "output_kind": kind,
        }
        given = {name: value for name, value in fields.items() if value is not None}
        return SamplingParams(**{"max_tokens": _DEFAULT_MAX_TOKENS, **defaults, **given})


R = TypeVar("R", bound=PromptRequest)


async def hold_named_or_first(registry: Registry, exchange: Exchange, name: object) -> Model:
    """FastChat's own workers ignore the name in a question about the model, so its clients may send any."""
    return exchange.hold(await registry.lease(str(name) if name in registry.names else None))


async def count_tokens(registry: Registry, exchange: Exchange) -> None:
    request = await _read_request(exchange, PromptRequest, {})
    builder = (await hold_named_or_first(registry, exchange, request.model)).llm.prompts
    chat = read_chat(request.prompt)
    if chat:
        ids = await builder.encode_chat(**chat, cache_salt=request.cache_salt)
    else:
        ids = await builder.encode(request.prompt, True, request.cache_salt, "prompt")
    await exchange.reply({"count": len(ids), "error_code": 0})


async def generate(registry: Registry, exchange: Exchange) -> None:
    opening, mailbox = await _submit(registry, exchange, RequestOutputKind.FINAL_ONLY)
    with mailbox:
        await exchange.reply(_frame(opening, await mailbox.get()))


async def generate_stream(registry: Registry, exchange: Exchange) -> None:
    await exchange.start_stream(FRAMES)  # first, so that an error is a frame too
    opening, mailbox = await _submit(registry, exchange, RequestOutputKind.CUMULATIVE)
    with mailbox:
        async for output in mailbox:
            frame = _frame(opening, output)
            if output.finished:  # readers take a frame's text or its reason, but not both
                await exchange.write(FRAMES.event(frame | {"finish_reason": None}))
            await exchange.write(FRAMES.event(frame))


async def _read_request(exchange: Exchange, request_type: type[R], unsupported: Unsupported) -> R:
    """FastChat's workers pass each number through `int` or `float`."""
    return await parse_body(exchange.body, lambda fields: convert_fields(fields, request_type, unsupported, False))


async def _submit(registry: Registry, exchange: Exchange, kind: RequestOutputKind) -> tuple[str, Mailbox]:
    """Also gives the text that stands before the answer."""
    request = await _read_request(exchange, GenerateRequest, _UNSUPPORTED)
    llm = exchange.hold(await registry.lease_to_generate(request.model)).llm
    params = request.sampling_params(llm.sampling_defaults, kind)
    chat = read_chat(request.prompt)
    if chat:
        prompt = await llm.prompts.from_chat(**chat, cache_salt=request.cache_salt, field="prompt")
    else:
        prompt = await llm.prompts.from_text(request.prompt, cache_salt=request.cache_salt)
    opening = request.prompt if request.echo else ""
    if chat and chat["add_generation_prompt"]:
        opening += prompt.reply.opened_thought  # a frame has no field for reasoning
    return opening, await llm.add_request(f"fastchat-{secrets.token_hex(16)}", prompt, params)


def _frame(opening: str, output: RequestOutput) -> Json:
    (choice,) = output.outputs
    prompt_tokens = len(output.prompt_token_ids)
    completion_tokens = len(choice.token_ids)
    return {
        "text": opening + choice.text,
        "error_code": 0,
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        },
        "cumulative_logprob": [choice.cumulative_logprob],
        "finish_reason": choice.finish_reason,
    }
