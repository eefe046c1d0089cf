"""POST /api/chat"""

import logging
from collections.abc import Awaitable, Callable

from headrace.errors import ContextOverflowError
from headrace.inputs.prompts import Prompt
from headrace.protocols import Json
from headrace.protocols.http import Exchange
from headrace.protocols.ollama.answer import Answer, answer_nothing
from headrace.protocols.ollama.body import read_request
from headrace.protocols.ollama.messages import in_openai_form, joined
from headrace.protocols.ollama.model import hold_model
from headrace.protocols.ollama.requests import ChatRequest, answer_room
from headrace.protocols.parsing import off_loop_if_large
from headrace.registry import Registry

logger = logging.getLogger(__name__)

Build = Callable[[list[Json]], Awaitable[Prompt]]


async def chat(registry: Registry, exchange: Exchange) -> None:
    request = await read_request(exchange, ChatRequest)
    if not request.messages:
        await answer_nothing(registry, exchange, request, _form)
        return
    model = await hold_model(registry, exchange, request, to_generate=True)
    answer = Answer(exchange, model, request, _form)
    params = request.sampling_params(model)
    given = await off_loop_if_large(len(exchange.body), lambda: in_openai_form(request.messages))
    messages = model.llm.modelfile.opened(given)
    continues = messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]

    def build(kept: list[Json]) -> Awaitable[Prompt]:
        conversation = request.conversation(model, joined(kept))
        conversation.tools = request.tools
        conversation.add_generation_prompt = not continues
        conversation.continue_final_message = continues
        return conversation.prompt(model.llm, labeller=model.labeller)

    kept = messages
    try:
        prompt = await build(kept)
    except ContextOverflowError:
        if request.truncate is False:
            raise
        context = model.llm.info.max_model_len
        kept = await _newest_that_fit(messages, build, context - answer_room(params, context))
        prompt = await build(kept)
        logger.warning("A chat did not fit the context of %d, and lost %d messages", context, len(messages) - len(kept))
    dropped = len(messages) - len(kept)
    await answer.run(prompt, params, lambda _: {"dropped_messages": dropped} if dropped else {})


def _form(text: str, beside: Json) -> Json:
    return {"message": {"role": "assistant", "content": text, **beside}}


async def _newest_that_fit(messages: list[Json], build: Build, longest: int) -> list[Json]:
    """Drop as few of the oldest exchanges as leave `longest` tokens. System messages and the last exchange stay."""

    def starting_at(start: int) -> list[Json]:
        return [message for message in messages[:start] if message["role"] == "system"] + messages[start:]

    async def fits(start: int) -> bool:
        try:
            prompt = await build(starting_at(start))
        except ContextOverflowError:
            return False
        return len(prompt.token_ids) <= longest

    starts = [position for position, message in enumerate(messages) if message["role"] == "user"]
    if not starts:
        return messages
    low = 0
    high = len(starts) - 1
    while low < high:
        middle = (low + high) // 2
        if await fits(starts[middle]):
            high = middle
        else:
            low = middle + 1
    return starting_at(starts[low])
