"""What a model's text files say of it. Telling it takes no engine."""

import asyncio
from pathlib import Path
from typing import NamedTuple

from headrace.config import EngineConfig
from headrace.llm.async_llm import AsyncLLM
from headrace.registry.slot import Slot
from headrace.settings.model_text import load_model_text
from headrace.settings.modelfile import Modelfile
from headrace.tasks import on_own_thread, start_shared
from headrace.text.chat_format import ChatFormat


class Description(NamedTuple):
    modelfile: Modelfile
    template: str
    capabilities: list[str]  # in Ollama's words

    @classmethod
    def of(cls, llm: AsyncLLM) -> "Description":
        return _described(llm.modelfile, llm.prompts.chat, llm.generates)


async def describe(slot: Slot) -> Description:
    """The files are read once, however many ask: that loads the tokenizer."""
    if slot.llm:
        return Description.of(slot.llm)
    reading = slot.describing
    if reading is None or (reading.done() and reading.exception()):
        reading = start_shared(on_own_thread(lambda: _read(slot)))
        slot.describing = reading
    description: Description = await asyncio.shield(reading)
    return description


def _read(slot: Slot) -> Description:
    path = slot.locate()
    assets = load_model_text(path, slot.config, slot.chat_template)
    chat = ChatFormat.of(assets, slot.config)
    return _described(Modelfile(slot.config, path), chat, _generates(slot.config, path))


def _generates(config: EngineConfig, path: Path) -> bool:
    from headrace.models.load import outline_model  # late, as it loads NumPy
    from headrace.models.poolers.wishes import PoolingWishes

    if ":" in config.backend:  # a back end from elsewhere has no outline
        return True
    return outline_model(path, config.max_model_len, PoolingWishes.of(config)).head is not None


def _described(modelfile: Modelfile, chat: ChatFormat | None, generates: bool) -> Description:
    if not generates:
        return Description(modelfile, "", ["embedding"])
    capabilities = ["completion"]
    if chat:
        capabilities.append("tools")
    if chat and chat.can_think:
        capabilities.append("thinking")
    return Description(modelfile, chat.source if chat else "", capabilities)
