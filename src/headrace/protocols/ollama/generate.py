"""POST /api/generate"""

from dataclasses import replace

from headrace.errors import ContextOverflowError, InvalidRequestError
from headrace.inputs.prompts import Prompt
from headrace.inputs.truncation import Truncation
from headrace.protocols import Json
from headrace.protocols.http import Exchange
from headrace.protocols.ollama.answer import Answer, answer_nothing
from headrace.protocols.ollama.body import read_request
from headrace.protocols.ollama.messages import joined
from headrace.protocols.ollama.model import OllamaModel, hold_model
from headrace.protocols.ollama.requests import GenerateRequest, answer_room
from headrace.registry import Registry
from headrace.settings.ollama_options import integer_option

_DEFAULT_NUM_KEEP = 4


async def generate(registry: Registry, exchange: Exchange) -> None:
    request = await read_request(exchange, GenerateRequest)
    if not request.prompt:
        await answer_nothing(registry, exchange, request, _form)
        return
    model = await hold_model(registry, exchange, request, to_generate=True)
    answer = Answer(exchange, model, request, _form)
    if request.raw and (request.system or request.context):
        raise InvalidRequestError("raw cannot go with system or context", "raw")
    params = request.sampling_params(model)
    try:
        prompt = await _prompt(model, request)
    except ContextOverflowError:
        if not request.truncate:
            raise
        prompt = await _cut_prompt(model, request, answer_room(params, model.llm.info.max_model_len))

    def closing(tokens: list[int]) -> Json:
        fields: Json = {}
        if not request.raw:
            fields["context"] = prompt.token_ids + tokens
        if prompt.truncated:
            fields["dropped_tokens"] = prompt.truncated
        return fields

    await answer.run(prompt, params, closing)


def _form(text: str, beside: Json) -> Json:
    return {"response": text, **beside}


async def _prompt(model: OllamaModel, request: GenerateRequest, truncation: Truncation | None = None) -> Prompt:
    turns = [{"role": "user", "content": request.prompt}]
    if request.system:
        turns.insert(0, {"role": "system", "content": request.system})
    # A context holds the Modelfile's examples already.
    conversation = request.conversation(model, joined(model.llm.modelfile.opened(turns, examples=not request.context)))
    builder = model.llm.prompts
    is_base_model = builder.chat is None and not model.llm.modelfile.wraps_prompts and not model.labeller
    if request.raw or (is_base_model and not request.system):
        return await builder.from_text(
            request.prompt, context=request.context, truncation=truncation, cache_salt=request.salt
        )
    return await conversation.prompt(
        model.llm, truncation, labeller=model.labeller, context=request.context, field="prompt"
    )


async def _cut_prompt(model: OllamaModel, request: GenerateRequest, room: int) -> Prompt:
    """The prompt's first `num_keep` tokens, and as much of its end as leaves `room`."""
    end = await _prompt(model, request, Truncation(-1, "left", room))
    keep = integer_option({"num_keep": _DEFAULT_NUM_KEEP} | request.all_options(model), "num_keep")
    if not 0 <= keep < len(end.token_ids):  # -1 is all
        keep = len(end.token_ids) - 1
    if keep == 0 or model.labeller:
        return end
    start = await _prompt(model, request, Truncation(keep, "right"))
    return replace(end, token_ids=start.token_ids + end.token_ids[keep:])
