"""Any number of inputs, as requests that are within the limits."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from typing import Any

from headrace.errors import InvalidRequestError
from headrace.outputs import Pooled
from headrace.progress import Progress

_INPUTS_A_REQUEST = 256
_SIZE_OF_A_REQUEST = 65_536  # in characters or ids, unless one input has more
_IN_FLIGHT = 3  # so that the engine never waits for the tokenizer


def as_inputs(prompts: object) -> list[Any]:
    """One prompt or several, in the forms that `LLM.generate` takes."""
    if isinstance(prompts, str | Mapping):
        return [_as_input(prompts)]
    if not isinstance(prompts, Sequence):
        raise InvalidRequestError("prompts must be a string or a list", "input")
    return [_as_input(prompt) for prompt in prompts]


def as_pairs(queries: str | Sequence[str], documents: str | Sequence[str]) -> list[tuple[str, str]]:
    """One query against each document, or a query for each."""
    queries = as_inputs(queries)
    documents = as_inputs(documents)
    if len(queries) == 1:
        queries = queries * len(documents)
    if len(queries) != len(documents):
        cause = f"there are {len(queries)} queries for {len(documents)} documents"
        raise InvalidRequestError(f"{cause}: give one, or one for each", "documents")
    return list(zip(queries, documents, strict=True))


async def in_parts(
    inputs: list[Any], run: Callable[[list[Any]], Coroutine[None, None, Pooled]], progress: Progress
) -> list[Pooled]:
    answers: list[Pooled] = []
    running: deque[tuple[int, asyncio.Task[Pooled]]] = deque()

    async def take_oldest() -> None:
        first, task = running[0]
        progress(first, len(inputs))
        try:
            answers.append(await task)
        except InvalidRequestError as error:
            if not first:
                raise
            raise type(error)(f"{error} (counting from input {first})", error.param) from None
        running.popleft()

    try:
        for first, last in _parts(inputs):
            running.append((first, asyncio.create_task(run(inputs[first:last]))))
            if len(running) == _IN_FLIGHT:
                await take_oldest()
        while running:
            await take_oldest()
    finally:
        for _, task in running:
            task.cancel()
        await asyncio.gather(*(task for _, task in running), return_exceptions=True)
    return answers


def _as_input(prompt: object) -> object:
    if isinstance(prompt, Mapping) and prompt.keys() in ({"prompt"}, {"prompt_token_ids"}):
        (prompt,) = prompt.values()
    return prompt


def _parts(inputs: list[Any]) -> Iterator[tuple[int, int]]:
    first = 0
    size = 0
    for last, each in enumerate(inputs, 1):
        texts = each if isinstance(each, tuple) else (each,)
        size += sum(len(text) for text in texts if isinstance(text, str | list))
        if last - first == _INPUTS_A_REQUEST or size >= _SIZE_OF_A_REQUEST or last == len(inputs):
            yield first, last
            first = last
            size = 0
