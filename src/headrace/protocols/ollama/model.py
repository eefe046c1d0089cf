"""The served model as Ollama's clients know it: its names, what it can do, and its card."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from headrace.errors import InvalidRequestError
from headrace.protocols.http import Exchange
from headrace.protocols.names import served_name, tagged
from headrace.protocols.ollama.card import Card, read_card
from headrace.registry import Model, Registry


class OllamaModel:
    def __init__(self, served: Model) -> None:
        self.llm = served.llm
        self.names = list(dict.fromkeys(map(tagged, served.names)))
        self.capabilities = ["completion"]
        chat = self.llm.prompts.chat
        if chat:
            self.capabilities.append("tools")
        if chat and chat.can_think:
            self.capabilities.append("thinking")

        # Read now, since the files may go or change later, but on a thread, so that the start does not wait.
        reader = ThreadPoolExecutor(1, "model-card")
        self._card = reader.submit(read_card, self.llm.model_path, self.llm.info.description)
        reader.shutdown(wait=False)

    async def card(self) -> Card:
        return await asyncio.shield(asyncio.wrap_future(self._card))


async def hold_model(registry: Registry, exchange: Exchange, name: str, to_generate: bool) -> OllamaModel:
    """The model that a request names, leased until its handler ends."""
    if not name:
        raise InvalidRequestError("model is missing", "model")
    lease = registry.lease_to_generate if to_generate else registry.lease
    return exchange.hold(await lease(served_name(registry, name))).view(OllamaModel)
