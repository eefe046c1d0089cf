"""Running one request, the same over HTTP, over gRPC and inside Triton."""

import math
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from headrace.delivery.mailbox import merge
from headrace.llm.async_llm import AsyncLLM
from headrace.outputs import CompletionOutput, RequestMetrics, RequestOutput
from headrace.protocols.http import encode_json
from headrace.protocols.triton.embedding import EmbeddingRequest
from headrace.protocols.triton.request import InferRequest
from headrace.protocols.triton.statistics import statistics_to_update
from headrace.protocols.triton.tensors import Tensors
from headrace.registry import Model, Registry
from headrace.registry.adapters import adapted

Send = Callable[[Tensors, bool], Awaitable[None]]  # a response, and whether it is the last
Report = Callable[[Sequence[str]], None]  # is told the keywords of a schema that bind nothing, before each response

_ELEMENTS: dict[str, Callable[[CompletionOutput], Any]] = {
    "text_output": lambda choice: choice.text,
    "finish_reason": lambda choice: str(choice.finish_reason),  # "None" until it ends
    "cumulative_logprob": lambda choice: math.nan if choice.cumulative_logprob is None else choice.cumulative_logprob,
    "logprobs": lambda choice: encode_json(choice.logprobs).decode(),
    "num_output_tokens": lambda choice: len(choice.token_ids),
}


class Summary(NamedTuple):
    prompt_tokens: int
    generated_tokens: int
    choices: int
    times: RequestMetrics


async def infer(llm: AsyncLLM, request: InferRequest, send: Send, report: Report | None = None) -> Summary:
    """Send every response. While `send` waits, new text merges in the request's mailbox."""
    if request.embedding:
        return await _embed(llm, request, request.embedding, send)
    prompt = await llm.prompts.from_text(request.prompt, cache_salt=request.cache_salt, field="text_input")
    no_logprobs: list[Any] | None = None if request.params.logprobs is None else []
    choices = [CompletionOutput(index, "", [], logprobs=no_logprobs) for index in range(request.params.n)]
    generated = 0
    request_id = f"triton-{secrets.token_hex(16)}"
    with await llm.add_request(request_id, prompt, request.params, priority=request.priority) as mailbox:
        async for _, output in merge([mailbox]):
            if len(output.outputs) == len(choices):
                choices = output.outputs
            else:  # a tensor has an element for each choice, even for one with nothing new
                news = {choice.index: choice for choice in output.outputs}
                choices = [news.get(choice.index) or _unchanged(choice) for choice in choices]
            generated += sum(len(choice.token_ids) for choice in choices)
            if report:
                report(mailbox.unenforced)
            await send(_tensors(request, output, choices), output.finished)
    return Summary(len(prompt.token_ids), generated, len(choices), output.metrics)


async def infer_and_count(
    registry: Registry, model: Model, name: str, request: InferRequest, send: Send, report: Report | None = None
) -> None:
    start = time.monotonic()
    try:
        if not request.embedding:
            model.llm.check_generates(name)
        llm = await adapted(registry, model, request.lora_name) if request.lora_name else model.llm
        summary = await infer(llm, request, send, report)
    except BaseException:  # a cancelled request counts as failed
        for statistics in statistics_to_update(model, name):
            statistics.add_failure(time.monotonic() - start)
        raise
    for statistics in statistics_to_update(model, name):
        statistics.add_success(time.monotonic() - start, summary.times)


async def _embed(llm: AsyncLLM, request: InferRequest, embedding: EmbeddingRequest, send: Send) -> Summary:
    pooled = await llm.embed([embedding.input], embedding.params(request.cache_salt), priority=request.priority)
    choice = CompletionOutput(0, encode_json(pooled.vectors[0].tolist()).decode(), [], finish_reason="stop")
    output = RequestOutput("", None, pooled.prompt_token_ids[0], None, [choice], True, 0, pooled.metrics)
    await send(_tensors(request, output, [choice]), True)
    return Summary(pooled.prompt_tokens, 0, 1, pooled.metrics)


def _unchanged(choice: CompletionOutput) -> CompletionOutput:
    logprobs: list[Any] | None = None if choice.logprobs is None else []
    return CompletionOutput(choice.index, "", [], choice.cumulative_logprob, logprobs, choice.finish_reason)


def _tensors(request: InferRequest, output: RequestOutput, choices: Sequence[CompletionOutput]) -> Tensors:
    tensors: Tensors = {}
    for name in request.outputs:
        if name == "num_input_tokens":
            tensors[name] = [len(output.prompt_token_ids)]
        elif name == "text_output" and request.echo:
            tensors[name] = [request.prompt + choice.text for choice in choices]
        else:
            tensors[name] = [_ELEMENTS[name](choice) for choice in choices]
    return tensors
