"""What chat and completions share: running a request's prompts, and the reply around their choices."""

import secrets
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

from headrace.checks import check_integer
from headrace.delivery.mailbox import Mailbox, merge
from headrace.errors import InvalidRequestError
from headrace.inputs.prompts import Prompt
from headrace.outputs import CompletionOutput, RequestOutput
from headrace.protocols.http import Exchange, StreamFormat, encode_json
from headrace.protocols.long_json import encode_in_turns
from headrace.protocols.openai.batch import add_batch
from headrace.protocols.openai.requests import GenerationRequest, StreamOptions
from headrace.registry import Model
from headrace.sampling import SamplingParams

Json = dict[str, Any]

EVENTS = StreamFormat(b"text/event-stream; charset=utf-8", b"data: ", b"\n\n", ending=b"data: [DONE]\n\n")


class Form(Protocol):
    """How a route writes the choices of one request."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        """`choices`, and any other field of the reply that is the route's own."""

    def chunks(self, index: int, output: RequestOutput, delta: CompletionOutput) -> list[Json]:
        """The choice of each chunk that carries this delta."""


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
    if limit > context:
        raise InvalidRequestError(f"{name} is {limit}, and this model's maximum context length is {context}", name)


async def answer(
    exchange: Exchange,
    model: Model,
    request: GenerationRequest,
    prompts: Sequence[Prompt],
    params: SamplingParams,
    form: Form,
) -> None:
    own_id = secrets.token_hex(16)  # a client's need not be unique
    head = {
        "id": f"{form.id_prefix}-{request.request_id or own_id}",
        "object": form.chunk_object if request.stream else form.whole_object,
        "created": int(time.time()),
        "model": model.names[0],
    }
    usage = Usage(
        prompt_tokens=sum(len(prompt.token_ids) for prompt in prompts),
        counts_completions=request.max_tokens != 0,
        truncated_tokens=sum(prompt.truncated for prompt in prompts),
    )
    with ExitStack() as running:
        try:
            mailboxes = await add_batch(model, own_id, prompts, params, request.priority, running)
            if request.stream:
                await mailboxes[0].admitted()  # so that a refusal sets the status
            else:
                outputs = [await mailbox.get() for mailbox in mailboxes]
        except InvalidRequestError as error:
            if error.param == "structured_outputs":
                error.param, _ = request.constraint()  # as the client named it
            raise
        if request.stream:
            await _stream(exchange, head, mailboxes, params.n, form, usage, request.stream_options or StreamOptions())
            return
    usage.completion_tokens = sum(len(choice.token_ids) for output in outputs for choice in output.outputs)
    usage.cached_tokens = sum(output.num_cached_tokens for output in outputs)
    await exchange.reply(head | form.whole(outputs) | {"usage": usage.json()})


async def _stream(
    exchange: Exchange,
    head: Json,
    mailboxes: Sequence[Mailbox],
    choices_each: int,
    form: Form,
    usage: Usage,
    options: StreamOptions,
) -> None:
    # This loop runs for every token, so all that a chunk has in common with the others is encoded once.
    opening = EVENTS.prefix + encode_json(head)[:-1] + b',"choices":['
    closing = b"]}" + EVENTS.suffix
    running_usage = options.include_usage and options.continuous_usage_stats
    begun: set[int] = set()
    await exchange.start_stream(EVENTS)
    async for position, output in merge(mailboxes):
        if position not in begun:
            begun.add(position)
            usage.cached_tokens += output.num_cached_tokens
        events = b""
        for delta in output.outputs:
            usage.completion_tokens += len(delta.token_ids)
            if running_usage:
                closing = b'],"usage":%b}%b' % (encode_json(usage.json()), EVENTS.suffix)
            for choice in form.chunks(position * choices_each + delta.index, output, delta):
                encoded = b"".join(await encode_in_turns(choice)) if choice["logprobs"] else encode_json(choice)
                events += opening + encoded + closing
        if events:
            await exchange.write(events)
    if options.include_usage:
        await exchange.write(EVENTS.event(head | {"choices": [], "usage": usage.json()}))
