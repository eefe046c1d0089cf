"""POST /api/generate"""

from dataclasses import replace

from headrace.errors import InvalidRequestError
from headrace.inputs.prompts import Prompt, Truncation
from headrace.protocols.http import Exchange
from headrace.protocols.ollama.answer import Answer, Json
from headrace.protocols.ollama.body import read_request
from headrace.protocols.ollama.model import OllamaModel, served_name
from headrace.protocols.ollama.requests import GenerateRequest, answer_room
from headrace.registry import Registry
from headrace.text.reply_format import PLAIN


async def generate(registry: Registry, exchange: Exchange) -> None:
    request = await read_request(exchange, GenerateRequest)
    model = exchange.hold(await registry.lease_to_generate(served_name(registry, request.model))).view(OllamaModel)
    answer = Answer(exchange, model, request, lambda text, beside: {"response": text, **beside})
    if not request.prompt:
        await answer.loaded()
        return
    if request.raw and (request.system or request.context):
        raise InvalidRequestError("raw cannot go with system or context", "raw")
    params = request.sampling_params(model)
    cut = Truncation(-1, room=answer_room(params, model.llm.info.max_model_len)) if request.truncate else None
    prompt = await _prompt(model, request, cut)

    def closing(tokens: list[int]) -> Json:
        context: Json = {} if request.raw else {"context": prompt.token_ids + tokens}
        return context | ({"dropped_tokens": prompt.truncated} if prompt.truncated else {})

    await answer.run(prompt, params, closing)


async def _prompt(model: OllamaModel, request: GenerateRequest, cut: Truncation | None) -> Prompt:
    builder, variables = model.llm.prompts, request.template_variables(model)
    if request.raw or (builder.chat is None and not request.system):  # a base model has no template to apply
        ids, reply = await builder.encode(request.prompt, True, None, "prompt"), PLAIN
    else:
        system = request.system or model.system
        turns = [{"role": "system", "content": system}] if system else []
        turns.append({"role": "user", "content": request.prompt})
        text, reply = await builder.render(turns, chat_template_kwargs=variables)
        ids = await builder.encode(text, False, None, "prompt")
    if request.context:
        builder.check_ids(request.context, "context")
        bos = await builder.encode("", True, None, "prompt")
        ids = request.context + (ids[len(bos) :] if ids[: len(bos)] == bos else ids)
    return replace(builder.from_ids(ids, truncation=cut), reply=reply)
