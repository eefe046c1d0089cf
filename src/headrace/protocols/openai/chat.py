"""POST /v1/chat/completions"""

from collections.abc import Sequence

from headrace.errors import InvalidRequestError
from headrace.outputs import CompletionOutput, RequestOutput
from headrace.protocols.http import Exchange
from headrace.protocols.openai.answer import Json, answer, check_output_limit
from headrace.protocols.openai.logprobs import chat_logprobs, prompt_logprobs
from headrace.protocols.openai.requests import ChatRequest, read_request
from headrace.protocols.served_model import ServedModel
from headrace.sampling import check_integer
from headrace.text.vocabulary import Vocabulary


async def create_chat_completion(model: ServedModel, exchange: Exchange) -> None:
    request = read_request(exchange, ChatRequest, model)
    check_output_limit("max_tokens", request.max_tokens, model)
    check_output_limit("max_completion_tokens", request.max_completion_tokens, model)
    check_integer("top_logprobs", request.top_logprobs, 0, model.llm.config.max_logprobs)
    if request.top_logprobs and not request.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    params = request.sampling_params(
        {"max_tokens": None} | model.llm.sampling_defaults,
        max_tokens=request.max_completion_tokens or request.max_tokens,
        logprobs=request.top_logprobs if request.logprobs else None,
    )
    prompt = await model.llm.prompts.from_chat(
        request.messages,
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=request.continue_final_message,
        chat_template_kwargs=request.chat_template_kwargs,
        add_special_tokens=request.add_special_tokens,
        cache_salt=request.cache_salt,
    )
    await answer(exchange, model, request, [prompt], params, ChatForm(request, model.llm.vocabulary))


class ChatForm:
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: ChatRequest, vocabulary: Vocabulary) -> None:
        self._request = request
        self._vocabulary = vocabulary
        self._begun: set[int] = set()

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        (output,) = outputs
        choices = [self._choice("message", {"role": "assistant", "content": c.text}, c) for c in output.outputs]
        if self._request.prompt_logprobs is None:
            return {"choices": choices}
        return {"choices": choices, "prompt_logprobs": prompt_logprobs(output.prompt_logprobs)}

    def chunks(self, index: int, output: RequestOutput, delta: CompletionOutput) -> list[Json]:
        content = self._choice("delta", {"content": delta.text}, delta)
        if index in self._begun:
            return [content]
        self._begun.add(index)
        return [self._choice("delta", {"role": "assistant", "content": ""}, CompletionOutput(index, "", [])), content]

    def _choice(self, key: str, message: Json, completion: CompletionOutput) -> Json:
        choice = {"index": completion.index, key: message, "logprobs": None, "finish_reason": completion.finish_reason}
        if completion.logprobs is not None:
            top = self._request.top_logprobs
            choice["logprobs"] = chat_logprobs(completion.token_ids, completion.logprobs, top, self._vocabulary)
        if completion.finish_reason:
            choice["stop_reason"] = completion.stop_reason
        return choice
