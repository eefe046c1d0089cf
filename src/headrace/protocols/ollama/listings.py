"""GET /api/tags, GET /api/ps and POST /api/show"""

import asyncio
import json
import math
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from typing import Any

from headrace.errors import CheckpointError
from headrace.learning.recipe import is_classifier
from headrace.protocols import Json
from headrace.protocols.http import Exchange
from headrace.protocols.ollama.body import Body, read_request
from headrace.protocols.ollama.card import Card, read_card
from headrace.protocols.ollama.model import served_name
from headrace.registry import Model, Registry, Slot
from headrace.registry.description import Description, describe
from headrace.registry.names import tagged
from headrace.settings.modelfile import Modelfile
from headrace.tenants import current_tenant

_NEVER = "2300-01-01T00:00:00Z"


class ShowRequest(Body, kw_only=True):
    name: str = ""  # the older spelling of `model`


class _CardReader:
    """Reads on a thread, so that nobody waits who does not need the card. The files may go or change later."""

    def __init__(self, model: Model) -> None:
        self._slot = model.slot
        self._begin()

    async def card(self) -> Card:
        has_failed = self._card.done() and self._card.exception()
        if has_failed or self._contents != self._slot.contents:
            self._begin()
        return await asyncio.shield(asyncio.wrap_future(self._card))

    def _begin(self) -> None:
        self._contents = self._slot.contents
        reader = ThreadPoolExecutor(1, "model-card")
        self._card: Future[Card] = reader.submit(lambda: read_card(self._slot.locate()))
        reader.shutdown(wait=False)


def begin_reading_cards(registry: Registry) -> None:
    for model in _listed(registry):
        if model.slot.llm:
            model.view(_CardReader)


async def list_models(registry: Registry, exchange: Exchange) -> None:
    await registry.refresh()
    entries = []
    for model in _listed(registry):
        with suppress(CheckpointError, OSError):  # one damaged file hides no other model
            card = await model.view(_CardReader).card()
            own: Json = {"size": card.size, "modified_at": card.modified_at}
            if model.slot.llm:
                own["capabilities"] = Description.of(model.slot.llm).capabilities
            entries += _entries(model, card, own)
    await exchange.reply({"models": entries})


async def list_running(registry: Registry, exchange: Exchange) -> None:
    entries = []
    for model in _listed(registry):
        if not model.is_loaded:
            continue
        info = model.llm.info
        claim = registry.loader.claims[model.slot]
        own: Json = {"expires_at": _expiry(model.slot), "context_length": info.max_model_len}
        with suppress(CheckpointError, OSError):  # one whose files have gone hides no other
            card = await model.view(_CardReader).card()
            size = claim.size or card.size
            entries += _entries(model, card, own | {"size": size, "size_vram": size if info.on_gpu else 0})
    await exchange.reply({"models": entries})


async def show(registry: Registry, exchange: Exchange) -> None:
    request = await read_request(exchange, ShowRequest)
    model = registry.find(await served_name(registry, request.model or request.name))
    card = await model.view(_CardReader).card()
    modelfile, template, capabilities = await describe(model.slot)
    if is_classifier(model):
        capabilities = ["completion"]  # or Ollama's clients would ask it for embeddings
    await exchange.reply(
        {
            "modelfile": _modelfile_text(tagged(model.names[0]), modelfile),
            "parameters": "\n".join(_parameter_lines(modelfile.options)),
            "template": template,
            "system": modelfile.system,
            "messages": modelfile.messages,
            "details": _details(model, card),
            "model_info": card.model_info,
            "capabilities": capabilities,
            "modified_at": card.modified_at,
        }
    )


def _listed(registry: Registry) -> list[Model]:
    """The highest version of each."""
    return list(dict.fromkeys(map(registry.find, registry.names)))


def _entries(model: Model, card: Card, own: Json) -> list[Json]:
    entry = {"digest": card.digest, "details": _details(model, card)} | own
    return [{"name": name, "model": name} | entry for name in dict.fromkeys(map(tagged, model.names))]


def _details(model: Model, card: Card) -> Json:
    llm = model.slot.llm
    return card.details_as(llm.info.description if llm else "") | {"parent_model": model.parent or ""}


def _expiry(slot: Slot) -> str:
    if slot.keep_alive == math.inf:
        return _NEVER
    may_know = current_tenant.get().is_operator  # when a model was last used tells of other tenants' requests
    idle_seconds = time.monotonic() - slot.last_used if may_know and not slot.leases else 0
    return (datetime.now(timezone.utc) + timedelta(seconds=slot.keep_alive - idle_seconds)).isoformat()


def _modelfile_text(name: str, modelfile: Modelfile) -> str:
    lines = [f"FROM {name}"]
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
