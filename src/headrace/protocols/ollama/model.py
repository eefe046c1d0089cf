"""The served model as Ollama's clients know it: its names, what it can do, and its Modelfile's settings."""

import asyncio
import os

from headrace.checkpoints.locate import locate
from headrace.checkpoints.ollama import read_modelfile
from headrace.errors import InvalidRequestError
from headrace.protocols.ollama.card import Card, read_card
from headrace.registry import Model, Registry


class OllamaModel:
    def __init__(self, served: Model) -> None:
        self.llm = served.llm
        self.names = list(dict.fromkeys(map(_tagged, served.names)))
        config = self.llm.config
        from_store = config.revision is None and not os.path.exists(config.model)  # noqa: PTH110 (as `locate` decides)
        stored = read_modelfile(config.model, locate(config.model)) if from_store else None
        self.system, self.options = (stored.system, stored.options) if stored else ("", {})
        chat = self.llm.prompts.chat
        self.capabilities = ["completion"]
        self.capabilities += ["tools"] if chat and chat.calls else []
        self.capabilities += ["thinking"] if chat and chat.think_tags else []
        self._card: Card | None = None

    async def card(self) -> Card:
        """Read on first use: most servers are never asked."""
        self._card = self._card or await asyncio.to_thread(read_card, self.llm.config)
        return self._card


def served_name(registry: Registry, name: str) -> str:
    """The registry's spelling of a name. Ollama's clients may change its case, and add or drop the default tag."""
    if not name:
        raise InvalidRequestError("model is missing", "model")
    if name in registry.names:
        return name
    return next((served for served in registry.names if _comparable(served) == _comparable(name)), name)


def _tagged(name: str) -> str:
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _comparable(name: str) -> str:
    return _tagged(name).lower().removeprefix("library/")
