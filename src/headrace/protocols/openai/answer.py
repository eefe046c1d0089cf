"""What chat and completions share: the reply around their choices, whole or streamed."""

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from headrace.checks import check_integer
from headrace.errors import InvalidRequestError
from headrace.inputs.prompts import Prompt
from headrace.protocols import Json
from headrace.protocols.body import hold_to_generate, read_request
from headrace.protocols.http import Exchange, StreamFormat, encode_json
from headrace.protocols.long_json import encode_in_turns
from headrace.protocols.openai.requests import GenerationRequest, StreamOptions
from headrace.registry import Model, Registry
from headrace.tenants.usage import current_bill

R = TypeVar("R", bound=GenerationRequest)

EVENTS = StreamFormat(b"text/event-stream; charset=utf-8", b"data: ", b"\n\n", ending=b"data: [DONE]\n\n")
_CHUNK_CLOSING = b"]}" + EVENTS.suffix


@dataclass(slots=True)
class Usage:
    prompt_tokens: int
    counts_completions: bool
    truncated_tokens: int
    completion_tokens: int = 0
    cached_tokens: int = 0

    def json(self) -> Json:
        completion_tokens = self.completion_tokens if self.counts_completions else 0
        truncated = {"truncated_tokens": self.truncated_tokens} if self.truncated_tokens else {}
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self.prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens} | truncated,
        }


def check_output_limit(name: str, limit: int | None, model: Model, lowest: int = 1) -> None:
    """A limit that only overflows together with the prompt is no error: the answer ends with the context."""
    if limit is None:
        return
    check_integer(name, limit, lowest)
    context = model.llm.info.max_model_len
    if limit > context and model.llm.generates:  # a classifier's answer takes no room
        raise InvalidRequestError(f"{name} is {limit}, and this model's maximum context length is {context}", name)


async def read_generation(registry: Registry, exchange: Exchange, request_type: type[R]) -> tuple[R, Model]:
    request = await read_request(exchange, request_type)
    if registry.force_include_usage:
        request.include_usage()
    current_bill.get().counts_output = request.max_tokens != 0
    return request, await hold_to_generate(registry, exchange, request)


@contextmanager
def naming_constraint(request: GenerationRequest) -> Iterator[None]:
    """An error in the constraint names the field that the client gave it in."""
    try:
        yield
    except InvalidRequestError as error:
        if error.param == "structured_outputs":
            error.param, _ = request.constraint()
        raise


class Envelope:
    """Its owner keeps `usage` up to date."""

    def __init__(
        self,
        exchange: Exchange,
        model: Model,
        request: GenerationRequest,
        prompts: Sequence[Prompt],
        id_prefix: str,
        kind: str,
    ) -> None:
        self.usage = Usage(
            prompt_tokens=sum(len(prompt.token_ids) for prompt in prompts),
            counts_completions=request.max_tokens != 0,
            truncated_tokens=sum(prompt.truncated for prompt in prompts),
        )
        self._exchange = exchange
        self._options = request.stream_options or StreamOptions()
        self._running_usage = self._options.include_usage and self._options.continuous_usage_stats
        self._head = {
            "id": f"{id_prefix}-{request.request_id or secrets.token_hex(16)}",
            "object": kind,
            "created": int(time.time()),
            "model": model.names[0],
        }
        # There is a chunk for every token, so all that they have in common is encoded once.
        self._chunk_opening = EVENTS.prefix + encode_json(self._head)[:-1] + b',"choices":['

    async def send_whole(self, fields: Json) -> None:
        await self._exchange.reply(self._head | fields | {"usage": self.usage.json()})

    def chunk(self, encoded_choice: bytes) -> bytes:
        if self._running_usage:
            usage = encode_json(self.usage.json())
            return b'%b%b],"usage":%b}%b' % (self._chunk_opening, encoded_choice, usage, EVENTS.suffix)
        return self._chunk_opening + encoded_choice + _CHUNK_CLOSING

    async def long_chunk(self, choice: Json) -> bytes:
        """For a choice that holds log probabilities."""
        return self.chunk(b"".join(await encode_in_turns(choice)))

    async def end_stream(self) -> None:
        if self._options.include_usage:
            await self._exchange.write(EVENTS.event(self._head | {"choices": [], "usage": self.usage.json()}))
