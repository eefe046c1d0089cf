"""The routes under /api, and the listings among them."""

import json
from functools import partial

from starlette.responses import PlainTextResponse
from starlette.routing import Route

from headrace.protocols.failures import UnsupportedError, plain_error
from headrace.protocols.http import Endpoint, Exchange
from headrace.protocols.ollama.answer import Json
from headrace.protocols.ollama.body import Body, read_request
from headrace.protocols.ollama.chat import chat
from headrace.protocols.ollama.generate import generate
from headrace.protocols.ollama.model import OllamaModel, served_name
from headrace.registry import Registry

API_VERSION = "0.24.0"  # of Ollama, not ours: clients choose features by it
_NEVER = "2300-01-01T00:00:00Z"
_STORE = "this server has one model, and never changes Ollama's store"
_REFUSED = {
    **dict.fromkeys(("pull", "push", "create", "copy", "delete", "blobs/{digest}"), _STORE),
    **dict.fromkeys(("embed", "embeddings"), "this server only generates text"),
}


class _ShowRequest(Body, kw_only=True):
    name: str = ""  # the older spelling


def routes(registry: Registry) -> list[Route]:
    handlers = [
        (["POST"], "chat", partial(chat, registry)),
        (["POST"], "generate", partial(generate, registry)),
        (["POST"], "show", partial(_show, registry)),
        (["GET"], "tags", partial(_tags, registry)),
        (["GET"], "ps", partial(_running, registry)),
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


async def _tags(registry: Registry, exchange: Exchange) -> None:
    entries = []
    for model in _models(registry):
        card = await model.card()
        entries += await _entries(model, {"modified_at": card.modified_at, "capabilities": model.capabilities})
    await exchange.reply({"models": entries})


async def _running(registry: Registry, exchange: Exchange) -> None:
    entries = []
    for model in _models(registry):
        info = model.llm.info
        size_vram = (await model.card()).size if info.on_gpu else 0
        own = {"expires_at": _NEVER, "size_vram": size_vram, "context_length": info.max_model_len}
        entries += await _entries(model, own)
    await exchange.reply({"models": entries})


def _models(registry: Registry) -> list[OllamaModel]:
    """The highest version of each."""
    return [model.view(OllamaModel) for model in dict.fromkeys(map(registry.find, registry.names))]


async def _entries(model: OllamaModel, own: Json) -> list[Json]:
    card = await model.card()
    entry = {"size": card.size, "digest": card.digest, "details": card.details} | own
    return [{"name": name, "model": name} | entry for name in model.names]


async def _show(registry: Registry, exchange: Exchange) -> None:
    request = await read_request(exchange, _ShowRequest)
    model = exchange.hold(await registry.lease(served_name(registry, request.model or request.name))).view(OllamaModel)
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
