"""GET /api/tags, GET /api/ps and POST /api/show"""

import json
from collections.abc import Mapping
from typing import Any

from headrace.protocols.http import Exchange
from headrace.protocols.ollama.answer import Json
from headrace.protocols.ollama.body import Body, read_request
from headrace.protocols.ollama.card import Card
from headrace.protocols.ollama.model import OllamaModel, hold_model
from headrace.registry import Registry

_NEVER = "2300-01-01T00:00:00Z"


class ShowRequest(Body, kw_only=True):
    name: str = ""  # the older spelling of `model`


def listed_models(registry: Registry) -> list[OllamaModel]:
    """The highest version of each."""
    return [model.view(OllamaModel) for model in dict.fromkeys(map(registry.find, registry.names))]


async def list_models(registry: Registry, exchange: Exchange) -> None:
    entries = []
    for model in listed_models(registry):
        card = await model.card()
        entries += _entries(model, card, {"modified_at": card.modified_at, "capabilities": model.capabilities})
    await exchange.reply({"models": entries})


async def list_running(registry: Registry, exchange: Exchange) -> None:
    entries = []
    for model in listed_models(registry):
        card = await model.card()
        info = model.llm.info
        own = {"expires_at": _NEVER, "size_vram": card.size if info.on_gpu else 0, "context_length": info.max_model_len}
        entries += _entries(model, card, own)
    await exchange.reply({"models": entries})


def _entries(model: OllamaModel, card: Card, own: Json) -> list[Json]:
    entry = {"size": card.size, "digest": card.digest, "details": card.details} | own
    return [{"name": name, "model": name} | entry for name in model.names]


async def show(registry: Registry, exchange: Exchange) -> None:
    request = await read_request(exchange, ShowRequest)
    model = await hold_model(registry, exchange, request.model or request.name, to_generate=False)
    card = await model.card()
    chat = model.llm.prompts.chat
    modelfile = model.llm.modelfile
    await exchange.reply(
        {
            "modelfile": _modelfile_text(model),
            "parameters": "\n".join(_parameter_lines(modelfile.options)),
            "template": chat.source if chat else "",
            "system": modelfile.system,
            "messages": modelfile.messages,
            "details": card.details,
            "model_info": card.model_info,
            "capabilities": model.capabilities,
            "modified_at": card.modified_at,
        }
    )


def _modelfile_text(model: OllamaModel) -> str:
    modelfile = model.llm.modelfile
    lines = [f"FROM {model.names[0]}"]
    lines += [f"PARAMETER {line}" for line in _parameter_lines(modelfile.options)]
    if modelfile.system:
        lines.append(f'SYSTEM """{modelfile.system}"""')
    lines += [f'MESSAGE {message["role"]} """{message["content"]}"""' for message in modelfile.messages]
    return "\n".join(lines) + "\n"


def _parameter_lines(options: Mapping[str, Any]) -> list[str]:
    lines = []
    for name, given in options.items():
        values = given if isinstance(given, list) else [given]
        lines += [f"{name} {json.dumps(value, ensure_ascii=False)}" for value in values]
    return lines
