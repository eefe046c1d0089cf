"""The routes of a worker. The gateway reads a failure from the body, so its status is 200."""

import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec
from starlette.routing import Route

from headrace.checks import check_integer
from headrace.delivery.mailbox import Mailbox
from headrace.errors import InvalidRequestError
from headrace.limits import LOWEST_TOP_P
from headrace.outputs import RequestOutput
from headrace.protocols.failures import Failure, to_failure
from headrace.protocols.fastchat.conversation import Conversation
from headrace.protocols.http import Endpoint, Exchange, StreamFormat
from headrace.protocols.parsing import Unsupported, convert_fields, parse_body
from headrace.registry import Model, Registry
from headrace.sampling import RequestOutputKind, SamplingParams

Json = dict[str, Any]

FRAMES = StreamFormat(b"application/octet-stream", b"", b"\0")
_UNSUPPORTED: Unsupported = {"best_of": (1,), "images": ([],), "logprobs": (), "use_beam_search": (False,)}
_ERROR_CODES = {400: 40302, 404: 40301, 413: 40303}
_CONTEXT_OVERFLOW, _OVERLOADED, _INTERNAL = 40303, 42903, 50001
_NO_EMBEDDINGS = "embeddings are not supported"


class PromptRequest(msgspec.Struct, kw_only=True):
    prompt: str
    model: str | None = None


class GenerateRequest(PromptRequest, kw_only=True):
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    max_new_tokens: int = 256
    stop: str | list[str] = ""
    stop_token_ids: list[int] | None = None
    echo: bool = True

    def sampling_params(self, kind: RequestOutputKind) -> SamplingParams:
        check_integer("max_new_tokens", self.max_new_tokens, 1)
        return SamplingParams(
            temperature=self.temperature,
            top_p=self.top_p or LOWEST_TOP_P,
            top_k=self.top_k,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            max_tokens=self.max_new_tokens,
            stop=list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)),
            stop_token_ids=self.stop_token_ids,
            output_kind=kind,
        )


def routes(registry: Registry) -> list[Route]:
    worker = _Worker(registry)
    handlers: dict[str, Callable[[Exchange], Awaitable[None]]] = {
        "/worker_generate_stream": worker.generate_stream,
        "/worker_generate": worker.generate,
        "/count_token": worker.count_tokens,
        "/worker_get_status": lambda exchange: exchange.reply(status(registry)),
        "/model_details": worker.describe,
        "/worker_get_conv_template": worker.describe_conversation,
        "/worker_get_embeddings": lambda exchange: exchange.reply(error_body(Failure(501, _NO_EMBEDDINGS))),
    }
    return [
        Route(path, Endpoint(partial(_failing_with_200, handler), error_body), methods=["POST"])
        for path, handler in handlers.items()
    ]


def status(registry: Registry) -> Json:
    """A worker has one context length and one conversation template, so it offers only the first model."""
    model = registry.find()
    stats = model.llm.stats
    return {"model_names": list(model.names), "speed": 1, "queue_length": stats.running + stats.waiting}


class _Worker:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    async def describe(self, exchange: Exchange) -> None:
        await exchange.reply({"context_length": self._registry.find().llm.info.max_model_len})

    async def describe_conversation(self, exchange: Exchange) -> None:
        await exchange.reply({"conv": self._registry.find().view(_conversation).json()})

    async def count_tokens(self, exchange: Exchange) -> None:
        model = exchange.hold(await self._registry.lease())
        request = await parse_body(exchange.body, lambda fields: convert_fields(fields, PromptRequest, {}))
        text = _mend(model, request.prompt)
        ids = await model.llm.prompts.encode(text, True, None, "prompt")
        await exchange.reply({"count": len(ids), "error_code": 0})

    async def generate(self, exchange: Exchange) -> None:
        echo, mailbox = await self._submit(exchange, RequestOutputKind.FINAL_ONLY)
        with mailbox:
            await exchange.reply(_frame(echo, await mailbox.get()))

    async def generate_stream(self, exchange: Exchange) -> None:
        await exchange.start_stream(FRAMES)  # first, so that an error is a frame too
        echo, mailbox = await self._submit(exchange, RequestOutputKind.CUMULATIVE)
        with mailbox:
            async for output in mailbox:
                frame = _frame(echo, output)
                if output.finished:  # readers take a frame's text or its reason, but not both
                    await exchange.write(FRAMES.event(frame | {"finish_reason": None}))
                await exchange.write(FRAMES.event(frame))

    async def _submit(self, exchange: Exchange, kind: RequestOutputKind) -> tuple[str, Mailbox]:
        """Also gives the text that stands before the answer."""
        request = await parse_body(
            exchange.body, lambda fields: convert_fields(fields, GenerateRequest, _UNSUPPORTED, strict=False)
        )
        model = exchange.hold(await self._registry.lease_to_generate(request.model))
        prompt, params = _mend(model, request.prompt), request.sampling_params(kind)
        mailbox = await model.llm.add_request(f"fastchat-{secrets.token_hex(16)}", prompt, params)
        return request.prompt if request.echo else "", mailbox


def _conversation(model: Model) -> Conversation:
    return Conversation.of(model.llm.prompts.chat)


def _mend(model: Model, prompt: str) -> str:
    try:
        return model.view(_conversation).mend(prompt)
    except InvalidRequestError:  # no gateway can have rendered this prompt, so its caller did
        return prompt


def _frame(echo: str, output: RequestOutput) -> Json:
    (choice,) = output.outputs
    prompt, completion = len(output.prompt_token_ids), len(choice.token_ids)
    return {
        "text": echo + choice.text,
        "error_code": 0,
        "usage": {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion},
        "cumulative_logprob": [choice.cumulative_logprob],
        "finish_reason": choice.finish_reason,
    }


async def _failing_with_200(handler: Callable[[Exchange], Awaitable[None]], exchange: Exchange) -> None:
    try:
        await handler(exchange)
    except Exception as error:
        if exchange.stream:
            raise
        await exchange.reply(error_body(to_failure(error)))


def error_body(failure: Failure) -> object:
    code = _CONTEXT_OVERFLOW if failure.overflow else _ERROR_CODES.get(failure.status, _INTERNAL)
    return {"text": failure.message, "error_code": _OVERLOADED if failure.overloaded else code}
