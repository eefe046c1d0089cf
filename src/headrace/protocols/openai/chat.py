"""POST /v1/chat/completions"""

from headrace.chat.events import Arguments, Call, CallStart, End, Event, Reasoning, Text, parts_of
from headrace.chat.reply import Delta, Reply
from headrace.checks import check_integer
from headrace.errors import InvalidRequestError
from headrace.learning.recipe import labeller_of
from headrace.protocols import Json
from headrace.protocols.http import Exchange, encode_json
from headrace.protocols.logprobs import token_entries
from headrace.protocols.openai.answer import (
    EVENTS,
    Envelope,
    check_output_limit,
    naming_constraint,
    read_generation,
)
from headrace.protocols.openai.logprobs import prompt_logprobs
from headrace.protocols.openai.requests import ChatRequest
from headrace.registry import Registry
from headrace.text.vocabulary import Vocabulary


async def create_chat_completion(registry: Registry, exchange: Exchange) -> None:
    request, model = await read_generation(registry, exchange, ChatRequest)
    check_output_limit("max_tokens", request.max_tokens, model)
    check_output_limit("max_completion_tokens", request.max_completion_tokens, model)
    check_integer("top_logprobs", request.top_logprobs, 0, model.llm.config.max_logprobs)
    if request.top_logprobs and not request.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    params = request.sampling_params(
        model.llm,
        default_max_tokens=None,
        max_tokens=request.max_completion_tokens or request.max_tokens,
        logprobs=request.top_logprobs if request.logprobs else None,
    )
    labeller = labeller_of(registry, model, request.priority)
    prompt = await request.conversation().prompt(model.llm, request.truncation(params.max_tokens), labeller=labeller)
    kind = "chat.completion.chunk" if request.stream else "chat.completion"
    envelope = Envelope(exchange, model, request, [prompt], "chatcmpl", kind)
    form = ChatForm(request, model.llm.vocabulary)
    with naming_constraint(request), await Reply.start(model.llm, prompt, params, request.priority) as reply:
        await reply.admitted()  # so that a refusal sets the status
        exchange.report_unenforced(reply.unenforced)
        if request.stream:
            await exchange.start_stream(EVENTS)
            await _stream(exchange, envelope, reply, form)
            return
        fields: Json = {"choices": [form.whole(delta) for delta in await reply.read()]}
    if request.prompt_logprobs is not None:
        fields["prompt_logprobs"] = prompt_logprobs(reply.prompt_logprobs)
    envelope.usage.completion_tokens = reply.completion_tokens
    envelope.usage.cached_tokens = reply.cached_tokens
    await envelope.send_whole(fields)


async def _stream(exchange: Exchange, envelope: Envelope, reply: Reply, form: "ChatForm") -> None:
    usage = envelope.usage
    while not reply.finished:
        events = b""
        for delta in await reply.read():
            usage.completion_tokens += len(delta.tokens.token_ids)
            usage.cached_tokens = reply.cached_tokens
            for choice in form.chunks(delta):
                if choice["logprobs"]:
                    events += await envelope.long_chunk(choice)
                else:
                    events += envelope.chunk(encode_json(choice))
        if events:
            await exchange.write(events)
    await envelope.end_stream()


class ChatForm:
    """Spells the events of one request's choices."""

    def __init__(self, request: ChatRequest, vocabulary: Vocabulary) -> None:
        self._request = request
        self._vocabulary = vocabulary
        self._latest_call: dict[int, int] = {}  # its index, for each choice that has begun

    def whole(self, delta: Delta) -> Json:
        parts = parts_of(delta.events)
        text = "".join(part.text for part in parts if isinstance(part, Text))
        reasoning = "".join(part.text for part in parts if isinstance(part, Reasoning))
        calls = [_call(part.id, part.name, part.arguments) for part in parts if isinstance(part, Call)]
        message: Json = {"role": "assistant", "content": text or (None if parts else "")}
        self._add_reasoning(message, reasoning)
        if calls:
            message["tool_calls"] = calls
        return self._choice("message", message, delta)

    def chunks(self, delta: Delta) -> list[Json]:
        chunks = []
        index = delta.tokens.index
        if index not in self._latest_call:
            self._latest_call[index] = 0
            opening = {"role": "assistant", "content": ""}
            chunks.append({"index": index, "delta": opening, "logprobs": None, "finish_reason": None})
        news = self._news(index, delta.events)
        if news or delta.tokens.finish_reason or delta.tokens.logprobs:
            chunks.append(self._choice("delta", news or {"content": ""}, delta))
        return chunks

    def _news(self, index: int, events: list[Event]) -> Json:
        news: Json = {}
        for event in events:
            if type(event) is Text:
                news["content"] = news.get("content", "") + event.text
            elif type(event) is Reasoning:
                self._add_reasoning(news, event.text)
            elif type(event) is CallStart:
                self._latest_call[index] = event.index
                news.setdefault("tool_calls", []).append({"index": event.index, **_call(event.id, event.name, "")})
            elif type(event) is Arguments:
                going_on = {"index": self._latest_call[index], "function": {"arguments": ""}}
                news.setdefault("tool_calls", [going_on])[-1]["function"]["arguments"] += event.text
        return news

    def _add_reasoning(self, message: Json, text: str) -> None:
        if text and self._request.include_reasoning:
            message["reasoning"] = message.get("reasoning", "") + text
            message["reasoning_content"] = message["reasoning"]  # clients read either name

    def _choice(self, key: str, message: Json, delta: Delta) -> Json:
        request = self._request
        tokens = delta.tokens
        choice: Json = {"index": tokens.index, key: message, "logprobs": None, "finish_reason": None}
        if tokens.logprobs is not None:
            top = len(set(request.logprob_token_ids or ())) or request.top_logprobs
            choice["logprobs"] = {"content": token_entries(tokens.token_ids, tokens.logprobs, top, self._vocabulary)}
        if tokens.finish_reason:
            end = delta.events[-1]
            assert isinstance(end, End)
            was_named = end.reason == "tool_calls" and isinstance(request.tool_choice, dict)
            choice["finish_reason"] = "stop" if was_named else end.reason
            choice["stop_reason"] = end.stop
        return choice


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
