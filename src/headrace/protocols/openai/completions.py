"""POST /v1/completions"""

import asyncio
import secrets
from collections.abc import Sequence
from contextlib import ExitStack

from headrace.delivery.mailbox import Mailbox, merge
from headrace.errors import InvalidRequestError
from headrace.inputs.prompts import Prompt, PromptBuilder
from headrace.limits import MAX_CHOICES_IN_ALL, MAX_PROMPT_ENTRIES
from headrace.outputs import CompletionOutput, RequestOutput
from headrace.protocols import Json
from headrace.protocols.http import Exchange, encode_json
from headrace.protocols.openai.answer import (
    EVENTS,
    Envelope,
    check_output_limit,
    naming_constraint,
    read_generation,
)
from headrace.protocols.openai.logprobs import CompletionLogprobs, prompt_logprobs
from headrace.protocols.openai.requests import CompletionRequest
from headrace.protocols.openai.several_prompts import add_batch
from headrace.registry import Registry
from headrace.sampling import SamplingParams
from headrace.text.detokenizer import decode
from headrace.text.vocabulary import Vocabulary

_DEFAULT_MAX_TOKENS = 16


async def create_completion(registry: Registry, exchange: Exchange) -> None:
    request, model = await read_generation(registry, exchange, CompletionRequest)
    check_output_limit("max_tokens", request.max_tokens, model, lowest=0 if request.echo else 1)
    params = request.sampling_params(
        model.llm,
        default_max_tokens=_DEFAULT_MAX_TOKENS,
        max_tokens=1 if request.max_tokens == 0 else request.max_tokens,  # the engine always draws a token
        logprobs=request.logprobs,
    )
    if request.echo and params.prompt_logprobs is None:
        params.prompt_logprobs = (request.logprobs or 0) if request.logprob_token_ids else request.logprobs
    prompts = await _prompts(request, params, model.llm.prompts)
    if request.echo or params.prompt_logprobs is not None:
        _check_repetition(prompts, params, "echo" if request.echo else "prompt_logprobs")
    form = CompletionForm(request, model.llm.vocabulary, params.skip_special_tokens)
    envelope = Envelope(exchange, model, request, prompts, "cmpl", "text_completion")
    with ExitStack() as running, naming_constraint(request):
        mailboxes = await add_batch(model, secrets.token_hex(16), prompts, params, request.priority, running)
        await mailboxes[0].admitted()  # so that a refusal sets the status
        exchange.report_unenforced(mailboxes[0].unenforced)
        if request.stream:
            await exchange.start_stream(EVENTS)
            await _stream(exchange, envelope, mailboxes, params.n, form)
            return
        outputs = [await mailbox.get() for mailbox in mailboxes]
    pairs = [(output, completion) for output in outputs for completion in output.outputs]
    envelope.usage.completion_tokens = sum(len(completion.token_ids) for _, completion in pairs)
    envelope.usage.cached_tokens = sum(output.num_cached_tokens for output in outputs)
    await envelope.send_whole({"choices": [form.choice(index, *pair) for index, pair in enumerate(pairs)]})


async def _stream(
    exchange: Exchange, envelope: Envelope, mailboxes: Sequence[Mailbox], choices_each: int, form: "CompletionForm"
) -> None:
    begun: set[int] = set()
    async for position, output in merge(mailboxes):
        if position not in begun:
            begun.add(position)
            envelope.usage.cached_tokens += output.num_cached_tokens
        events = b""
        for delta in output.outputs:
            envelope.usage.completion_tokens += len(delta.token_ids)
            choice = form.choice(position * choices_each + delta.index, output, delta)
            events += await envelope.long_chunk(choice) if choice["logprobs"] else envelope.chunk(encode_json(choice))
        if events:
            await exchange.write(events)
    await envelope.end_stream()


async def _prompts(request: CompletionRequest, params: SamplingParams, builder: PromptBuilder) -> list[Prompt]:
    given = request.prompt
    is_batch = isinstance(given, list) and bool(given) and not isinstance(given[0], int)
    batch: Sequence[object] = given if is_batch else [given]
    if len(batch) * params.n > MAX_CHOICES_IN_ALL:
        raise InvalidRequestError(f"the number of prompts times n must be at most {MAX_CHOICES_IN_ALL}", "prompt")
    prompts: list[Prompt] = []
    salt = request.cache_salt
    truncation = request.truncation(params.max_tokens)
    for item in batch:
        if prompts:
            await asyncio.sleep(0)  # many short prompts must not stall other streams either
        if isinstance(item, str):
            prompt = await builder.from_text(
                item, add_special_tokens=request.add_special_tokens, cache_salt=salt, truncation=truncation
            )
        else:
            prompt = builder.from_ids(item, cache_salt=salt, truncation=truncation)
        prompts.append(prompt)
    return prompts


def _check_repetition(prompts: list[Prompt], params: SamplingParams, field: str) -> None:
    """Each choice repeats its prompt, which costs the engine nothing and so is bounded by nothing else."""
    entries = sum(len(prompt.token_ids) for prompt in prompts) * params.n * (1 + (params.prompt_logprobs or 0))
    if entries > MAX_PROMPT_ENTRIES:
        raise InvalidRequestError(
            f"with {field} the reply would repeat {entries:,} tokens and alternatives, and the limit is "
            f"{MAX_PROMPT_ENTRIES:,}: send fewer prompts, or lower n or logprobs",
            field,
        )


class CompletionForm:
    def __init__(self, request: CompletionRequest, vocabulary: Vocabulary, skip_special_tokens: bool) -> None:
        self._request = request
        self._vocabulary = vocabulary
        self._skip_special_tokens = skip_special_tokens
        self._echoed: set[int] = set()  # the choices whose prompt has been sent
        self._logprobs: dict[int, CompletionLogprobs] = {}  # by choice

    def choice(self, index: int, output: RequestOutput, completion: CompletionOutput) -> Json:
        request = self._request
        if request.max_tokens == 0:
            completion = CompletionOutput(index, "", [], finish_reason="length")
        text = completion.text
        echo = None
        if request.echo and index not in self._echoed:
            self._echoed.add(index)
            echo = self._prompt_text(output)
            text = echo + text

        choice: Json = {"index": index, "text": text, "logprobs": None, "finish_reason": completion.finish_reason}
        if request.logprobs is not None or request.logprob_token_ids:
            if index not in self._logprobs:
                self._logprobs[index] = CompletionLogprobs(output, self._vocabulary, self._skip_special_tokens)
            choice["logprobs"] = self._logprobs[index].columns(output, completion, echo)
        if request.prompt_logprobs is not None:
            choice["prompt_logprobs"] = prompt_logprobs(output.prompt_logprobs)
        if completion.finish_reason:
            choice["stop_reason"] = completion.stop_reason
        return choice

    def _prompt_text(self, output: RequestOutput) -> str:
        if output.prompt is not None:
            return output.prompt
        return decode(output.prompt_token_ids, self._vocabulary)
