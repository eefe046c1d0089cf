"""POST /api/chat"""

import logging
from collections import deque
from collections.abc import Iterator
from itertools import count

from headrace.checks import check_count
from headrace.errors import InvalidRequestError
from headrace.inputs.prompts import Prompt, PromptBuilder
from headrace.limits import MAX_MESSAGES, MAX_TOOLS
from headrace.protocols.http import Exchange
from headrace.protocols.ollama.answer import Answer, Json
from headrace.protocols.ollama.body import read_request
from headrace.protocols.ollama.model import OllamaModel, served_name
from headrace.protocols.ollama.requests import ChatRequest, answer_room
from headrace.registry import Registry

logger = logging.getLogger(__name__)


async def chat(registry: Registry, exchange: Exchange) -> None:
    request = await read_request(exchange, ChatRequest)
    model = exchange.hold(await registry.lease_to_generate(served_name(registry, request.model))).view(OllamaModel)
    answer = Answer(exchange, model, request, _form)
    if not request.messages:
        await answer.loaded()
        return
    if request.tools and "tools" not in model.capabilities:
        raise InvalidRequestError(f"{request.model!r} does not support tools", "tools")
    check_count("messages", request.messages, MAX_MESSAGES)
    params = request.sampling_params(model)
    messages = list(_in_openai_form(request.messages))
    if model.system and messages[0].get("role") != "system":
        messages.insert(0, {"role": "system", "content": model.system})
    continues = messages[-1].get("role") == "assistant" and not messages[-1].get("tool_calls")
    options: Json = {
        "add_generation_prompt": not continues,
        "continue_final_message": continues,
        "chat_template_kwargs": request.template_variables(model),
        "tools": request.tools,
    }
    builder = model.llm.prompts
    if request.truncate is False:
        prompt, dropped = await builder.from_chat(messages, **options), 0
    else:
        prompt, dropped = await _fitted(builder, messages, options, answer_room(params, builder.max_model_len))
    await answer.run(prompt, params, lambda _: {"dropped_messages": dropped} if dropped else {})


def _form(text: str, beside: Json) -> Json:
    return {"message": {"role": "assistant", "content": text, **beside}}


def _in_openai_form(messages: list[Json]) -> Iterator[Json]:
    """Ollama's clients may leave ids out, and some templates insist on ids of nine characters, so all get new ones."""
    new_ids = (f"{number:09}" for number in count(1))
    unanswered: deque[tuple[object, str]] = deque()  # the client's id and ours
    for position, message in enumerate(messages):
        if message.get("images"):
            raise InvalidRequestError(f"messages[{position}].images is not supported", "messages")
        turn = {
            "role": role.lower() if isinstance(role := message.get("role"), str) else role,
            "content": "" if message.get("content") is None else message["content"],
            "reasoning": message.get("thinking") or None,
            "name": message.get("tool_name") or None,
            "tool_calls": (calls := message.get("tool_calls")),
        }
        if calls and isinstance(calls, list) and all(isinstance(call, dict) for call in calls):
            check_count(f"messages[{position}].tool_calls", calls, MAX_TOOLS)  # each result searches them
            unanswered = deque((call.get("id"), next(new_ids)) for call in calls)
            turn["tool_calls"] = [call | {"id": ours} for call, (_, ours) in zip(calls, unanswered, strict=True)]
        elif turn["role"] == "tool" and unanswered:
            ids = next((ids for ids in unanswered if ids[0] == message.get("tool_call_id")), unanswered[0])
            unanswered.remove(ids)
            turn["tool_call_id"] = ids[1]
        yield turn


async def _fitted(builder: PromptBuilder, messages: list[Json], options: Json, room: int) -> tuple[Prompt, int]:
    """Drop as few of the oldest exchanges as leave `room`. System messages and the last exchange stay."""

    async def build(start: int) -> tuple[Prompt, int]:
        kept = [message for message in messages[:start] if message["role"] == "system"] + messages[start:]
        text, reply = await builder.render(kept, **options)
        ids = await builder.encode(text, False, None, "messages")
        return Prompt(ids, text, None, reply=reply), len(messages) - len(kept)

    longest = builder.max_model_len - room
    prompt, dropped = await build(0)
    starts = [position for position, message in enumerate(messages) if message["role"] == "user"]
    if len(prompt.token_ids) > longest and starts:
        low, high = 0, len(starts) - 1
        while low < high:
            middle = (low + high) // 2
            fits = len((await build(starts[middle]))[0].token_ids) <= longest
            low, high = (low, middle) if fits else (middle + 1, high)
        prompt, dropped = await build(starts[low])
    builder.check_length(len(prompt.token_ids), "messages")
    if dropped:
        logger.warning("A chat did not fit the context of %d, and lost %d messages", builder.max_model_len, dropped)
    return prompt, dropped
