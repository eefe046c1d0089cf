"""POST /v1/chat/completions"""

from collections.abc import Sequence

from headrace.checks import check_integer
from headrace.errors import InvalidRequestError
from headrace.outputs import CompletionOutput, RequestOutput
from headrace.protocols.body import hold_to_generate, read_request
from headrace.protocols.http import Exchange
from headrace.protocols.logprobs import token_entries
from headrace.protocols.openai.answer import Json, answer, check_output_limit
from headrace.protocols.openai.logprobs import prompt_logprobs
from headrace.protocols.openai.requests import ChatRequest
from headrace.registry import Registry
from headrace.text.reply_format import ReplyFormat
from headrace.text.reply_parser import Reply, ReplyParser, ToolCall
from headrace.text.vocabulary import Vocabulary


async def create_chat_completion(registry: Registry, exchange: Exchange) -> None:
    request = await read_request(exchange, ChatRequest)
    model = await hold_to_generate(registry, exchange, request)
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
    prompt = await model.llm.prompts.from_chat(
        model.llm.modelfile.opened(request.messages),
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=request.continue_final_message,
        chat_template_kwargs=request.template_variables(),
        tools=request.tools,
        tool_choice=request.tool_choice,
        parallel_tool_calls=request.parallel_tool_calls,
        add_special_tokens=request.add_special_tokens,
        cache_salt=request.cache_salt,
        truncation=request.truncation(params.max_tokens),
    )
    await answer(exchange, model, request, [prompt], params, ChatForm(request, prompt.reply, model.llm.vocabulary))


class ChatForm:
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: ChatRequest, reply_format: ReplyFormat, vocabulary: Vocabulary) -> None:
        self._request = request
        self._reply_format = reply_format
        self._vocabulary = vocabulary
        self._parsers: dict[int, ReplyParser] = {}  # for each choice that has begun

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        (output,) = outputs
        choices = []
        for completion in output.outputs:
            parser = ReplyParser(self._reply_format)
            reply = parser.push(completion.text, last=True)
            message = {"role": "assistant", "content": None if reply.calls or reply.reasoning else ""}
            choices.append(self._choice("message", message | self._parts(reply), completion, parser.called))
        if self._request.prompt_logprobs is None:
            return {"choices": choices}
        return {"choices": choices, "prompt_logprobs": prompt_logprobs(output.prompt_logprobs)}

    def chunks(self, index: int, output: RequestOutput, delta: CompletionOutput) -> list[Json]:
        chunks = []
        if (parser := self._parsers.get(index)) is None:
            parser = self._parsers[index] = ReplyParser(self._reply_format)
            chunks.append(self._choice("delta", {"role": "assistant", "content": ""}, CompletionOutput(index, "", [])))
        parts = self._parts(parser.push(delta.text, last=delta.finish_reason is not None))
        if parts or delta.finish_reason or delta.logprobs:
            chunks.append(self._choice("delta", parts or {"content": ""}, delta, parser.called))
        return chunks

    def _parts(self, reply: Reply) -> Json:
        parts: Json = {"content": reply.content} if reply.content else {}
        if reply.reasoning and self._request.include_reasoning:
            parts["reasoning"] = parts["reasoning_content"] = reply.reasoning  # clients read either name
        if reply.calls:
            parts["tool_calls"] = [self._call(call) for call in reply.calls]
        return parts

    def _call(self, call: ToolCall) -> Json:
        index = {"index": call.index} if self._request.stream else {}
        if call.name is None:
            return index | {"function": {"arguments": call.arguments}}
        return index | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

    def _choice(self, key: str, message: Json, completion: CompletionOutput, called: bool = False) -> Json:
        request = self._request
        choice = {"index": completion.index, key: message, "logprobs": None, "finish_reason": completion.finish_reason}
        if completion.logprobs is not None:
            top = len(set(request.logprob_token_ids or ())) or request.top_logprobs
            entries = token_entries(completion.token_ids, completion.logprobs, top, self._vocabulary)
            choice["logprobs"] = {"content": entries}
        if completion.finish_reason:
            choice["stop_reason"] = completion.stop_reason
            if called and completion.finish_reason == "stop" and not isinstance(request.tool_choice, dict):
                choice["finish_reason"] = "tool_calls"  # a call that the request named ends with "stop"
        return choice
