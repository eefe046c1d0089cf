"""What a name stands for: an engine, and perhaps something of its own on top."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, cast

from headrace.llm.async_llm import AsyncLLM
from headrace.registry.slot import Slot

View = TypeVar("View")


class Attachment(Protocol):
    """What a model adds to an engine that it may share, such as a classifier's head. Equal ones do the same."""

    async def attach(self, llm: AsyncLLM) -> object:
        """Called once for each engine that is loaded, before the model's first lease on it. It takes no lease."""


@dataclass(frozen=True, eq=False)
class Adapter:
    """The attachment of a LoRA adapter. No two are equal, so a reload reads its files again."""

    source: str

    async def attach(self, llm: AsyncLLM) -> AsyncLLM:
        return await llm.with_adapter(self.source)


@dataclass(eq=False)
class Model:
    """One version of a model. It has its names whether or not it is loaded."""

    slot: Slot
    names: Sequence[str]  # it answers to all of them
    version: str = "1"
    attachment: Attachment | None = None
    parent: str | None = None  # the name of the model that it adapts
    aliases: Sequence[str] = ()  # it answers to these too, but listings leave them out
    is_listed: bool = True  # false for one that is only there to help another
    is_configured: bool = False  # an adapter of the settings, which goes when they no longer name it
    created: int = field(default_factory=lambda: int(time.time()))
    _views: dict[Callable[["Model"], Any], Any] = field(default_factory=dict, init=False)

    @property
    def llm(self) -> AsyncLLM:
        """Only under a lease."""
        if isinstance(self.attachment, Adapter):
            return cast(AsyncLLM, self.attached)
        assert self.slot.llm is not None
        return self.slot.llm

    @property
    def attached(self) -> object:
        """What its attachment made of the engine, or None if it has none. Only under a lease."""
        return self.slot.attaching[self].result() if self.attachment else None

    @property
    def is_loaded(self) -> bool:
        if self.attachment is None:
            return self.slot.llm is not None
        attaching = self.slot.attaching.get(self)
        return attaching is not None and attaching.done()

    def check_can_generate(self, priority: int) -> None:
        """Only under a lease. Raises OverloadedError while the engine is refusing such requests."""
        if self.attachment is None or self.parent:  # any other attachment answers for itself
            self.llm.check_generates(self.names[0])
        self.llm.check_admission(priority)

    def view(self, make: Callable[["Model"], View]) -> View:
        """What a protocol keeps about this model. It is made at the first call, and outlasts the model's engines."""
        if make not in self._views:
            self._views[make] = make(self)
        return cast(View, self._views[make])
