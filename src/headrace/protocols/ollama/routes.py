"""The routes under /api, and the listings among them."""

import json
from functools import partial

import msgspec
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from headrace.protocols.failures import UnsupportedError, plain_error
from headrace.protocols.http import Endpoint, Exchange
from headrace.protocols.ollama.answer import Json
from headrace.protocols.ollama.chat import chat
from headrace.protocols.ollama.generate import generate
from headrace.protocols.ollama.model import OllamaModel
from headrace.protocols.parsing import parse_request
from headrace.protocols.served_model import ServedModel

API_VERSION = "0.24.0"  # of Ollama, not ours: clients choose features by it
_NEVER = "2300-01-01T00:00:00Z"
_STORE = "this server has one model, and never changes Ollama's store"
_REFUSED = {
    **dict.fromkeys(("pull", "push", "create", "copy", "delete", "blobs/{digest}"), _STORE),
    **dict.fromkeys(("embed", "embeddings"), "this server only generates text"),
}


class _ShowRequest(msgspec.Struct):
    model: str = ""
    name: str = ""  # the older spelling


def routes(served: ServedModel) -> list[Route]:
    model = OllamaModel(served)
    handlers = [
        (["POST"], "chat", partial(chat, model)),
        (["POST"], "generate", partial(generate, model)),
        (["POST"], "show", partial(_show, model)),
        (["GET"], "tags", partial(_tags, model)),
        (["GET"], "ps", partial(_running, model)),
        (["GET"], "version", partial(_version)),
        *((["POST", "DELETE", "HEAD"], path, partial(_refuse, reason)) for path, reason in _REFUSED.items()),
    ]
    return [
        Route("/", PlainTextResponse("Ollama is running"), methods=["GET"]),
        *(Route(f"/api/{path}", Endpoint(handler, plain_error), methods=verbs) for verbs, path, handler in handlers),
    ]


async def _version(exchange: Exchange) -> None:
    await exchange.reply({"version": API_VERSION})


async def _refuse(reason: str, exchange: Exchange) -> None:
    raise UnsupportedError(f"{exchange.scope['path'][:200]} is not supported: {reason}")


async def _tags(model: OllamaModel, exchange: Exchange) -> None:
    card = await model.card()
    await exchange.reply(await _listing(model, {"modified_at": card.modified_at, "capabilities": model.capabilities}))


async def _running(model: OllamaModel, exchange: Exchange) -> None:
    info = model.llm.info
    size_vram = (await model.card()).size if info.on_gpu else 0
    own = {"expires_at": _NEVER, "size_vram": size_vram, "context_length": info.max_model_len}
    await exchange.reply(await _listing(model, own))


async def _listing(model: OllamaModel, own: Json) -> Json:
    card = await model.card()
    entry = {"size": card.size, "digest": card.digest, "details": card.details} | own
    return {"models": [{"name": name, "model": name} | entry for name in model.names]}


async def _show(model: OllamaModel, exchange: Exchange) -> None:
    request = parse_request(exchange.body, _ShowRequest, {})
    model.check_name(request.model or request.name)
    card, chat_format = await model.card(), model.llm.prompts.chat
    parameters = [
        f"{name} {json.dumps(value, ensure_ascii=False)}"
        for name, values in model.options.items()
        for value in (values if isinstance(values, list) else [values])
    ]
    modelfile = [f"FROM {model.names[0]}", *(f"PARAMETER {line}" for line in parameters)]
    modelfile += [f'SYSTEM """{model.system}"""'] if model.system else []
    await exchange.reply(
        {
            "modelfile": "\n".join(modelfile) + "\n",
            "parameters": "\n".join(parameters),
            "template": chat_format.source if chat_format else "",
            "system": model.system,
            "details": card.details,
            "model_info": card.model_info,
            "capabilities": model.capabilities,
            "modified_at": card.modified_at,
        }
    )
