"""POST /v1/responses"""

from functools import partial

from headrace.chat.conversation import Conversation
from headrace.chat.events import End, parts_of
from headrace.chat.reply import Reply
from headrace.errors import ContextOverflowError, HeadraceError
from headrace.inputs.prompts import Prompt
from headrace.learning.recipe import labeller_of
from headrace.llm.async_llm import AsyncLLM
from headrace.protocols import Json
from headrace.protocols.body import hold_to_generate, read_request
from headrace.protocols.failures import to_failure
from headrace.protocols.http import Exchange, encode_json
from headrace.protocols.named_events import NAMED_EVENTS
from headrace.protocols.parsing import off_loop_if_large
from headrace.protocols.responses.history import message_of, read_history, recall
from headrace.protocols.responses.ids import new_response_id
from headrace.protocols.responses.requests import ResponsesRequest
from headrace.protocols.responses.response import Response
from headrace.protocols.responses.store import Store, Stored
from headrace.protocols.responses.stream import EventWriter
from headrace.protocols.responses.tools import Tool, read_choice, read_tools
from headrace.protocols.turn import admitted_reply
from headrace.registry import Model, Registry


async def create_response(registry: Registry, store: Store, exchange: Exchange) -> None:
    request = await read_request(exchange, ResponsesRequest)
    request.check_supported()
    model = await hold_to_generate(registry, exchange, request)
    llm = model.llm
    params = request.sampling_params(llm)
    recalled = recall(request, store)
    size = len(exchange.body) + recalled.size()
    history = await off_loop_if_large(size, partial(read_history, request, recalled))
    tools = await off_loop_if_large(size, partial(read_tools, request.tools))
    prompt = await _prompt(registry, model, request, history, tools)

    response = Response(new_response_id(registry.replica), model.names[0], request, params, tools)
    writer = EventWriter(response)
    async with admitted_reply(exchange, llm, request, prompt, params) as reply:
        if any(tool.has_grammar for tool in tools.values()):
            exchange.report_unenforced([*reply.unenforced, "format"])
        if request.stream:
            end = await _stream_items(exchange, reply, response, writer)
        else:
            end = await _add_items(reply, response)
    response.finish(end, reply, await _count_thoughts(llm, response, request.cache_salt))

    if request.store:  # before the client hears of the end, as it may go on at once
        output = [encode_json(message_of(item, "output")) for item in response.output]
        store.put(response.id, Stored(encode_json(response.json()), encode_json(history), output))
    if request.stream:
        await exchange.write(writer.state(response.status))
    else:
        await exchange.reply(response.json())


async def _prompt(
    registry: Registry, model: Model, request: ResponsesRequest, history: list[Json], tools: dict[str, Tool]
) -> Prompt:
    instructions = [{"role": "system", "content": request.instructions}] if request.instructions else []
    offered, choice = read_choice(request.tool_choice, tools)
    effort = request.reasoning.effort
    conversation = Conversation(
        instructions + history,
        offered or None,
        choice,
        request.parallel_tool_calls,
        thinking=effort != "none" if effort else None,
        reasoning_effort=effort,
        variables=request.chat_template_kwargs,
        cache_salt=request.cache_salt,
    )
    try:
        return await conversation.prompt(model.llm, labeller=labeller_of(registry, model, request.priority))
    except ContextOverflowError as error:
        if request.truncation == "auto":
            raise ContextOverflowError(f"{error}; truncation 'auto' is not supported", "truncation") from None
        raise ContextOverflowError(str(error), "input") from None


async def _add_items(reply: Reply, response: Response) -> End:
    *events, end = await reply.events()
    assert isinstance(end, End)
    parts = parts_of(events)
    for part in parts:
        response.add(part, end if part is parts[-1] else None)
    return end


async def _stream_items(exchange: Exchange, reply: Reply, response: Response, writer: EventWriter) -> End:
    await exchange.start_stream(NAMED_EVENTS)
    await exchange.write(writer.state("created") + writer.state("in_progress"))
    try:
        while not reply.finished:
            (delta,) = await reply.read()
            events = b"".join(map(writer.spell, delta.events))
            if events:
                await exchange.write(events)
    except HeadraceError as error:
        response.fail(to_failure(error).message)
        await exchange.write(writer.state("failed"))
        raise  # some clients read the event above, and others only the error that follows
    end = delta.events[-1]
    assert isinstance(end, End)
    return end


async def _count_thoughts(llm: AsyncLLM, response: Response, cache_salt: str | None) -> int:
    """Events know nothing of tokens, so the reasoning is tokenised again."""
    if not response.thoughts:
        return 0
    return len(await llm.prompts.encode("".join(response.thoughts), False, cache_salt, "reasoning"))
