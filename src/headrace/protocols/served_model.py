"""The model behind the routes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from headrace.llm.async_llm import AsyncLLM
from headrace.protocols.failures import UnknownModelError


@dataclass(frozen=True)
class ServedModel:
    llm: AsyncLLM
    names: Sequence[str]  # it answers to all of them, and replies carry the first
    created: int = field(default_factory=lambda: int(time.time()))

    def check_name(self, name: str | None) -> None:
        """A request may leave the name out."""
        if name and name not in self.names:
            raise UnknownModelError(f"the model {name[:200]!r} does not exist: this is {self.names[0]!r}", "model")
