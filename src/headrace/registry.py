"""The models that a server has. A protocol finds one by name, and holds a lease on it while it answers."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from headrace.errors import UnknownModelError
from headrace.llm.async_llm import AsyncLLM
from headrace.receipt import note_model

View = TypeVar("View")


@dataclass(eq=False)
class Model:
    """One version of a model. Several may share an engine."""

    llm: AsyncLLM
    names: Sequence[str]  # it answers to all of them
    version: str = "1"
    created: int = field(default_factory=lambda: int(time.time()))
    leases: int = 0
    _views: dict[Callable[["Model"], Any], Any] = field(default_factory=dict)

    def view(self, make: Callable[["Model"], View]) -> View:
        """What a protocol keeps about this model. It is made at the first call, and lasts as long as the model."""
        if make not in self._views:
            self._views[make] = make(self)
        return cast(View, self._views[make])


class Lease:
    """The model is in use until the `with` block ends."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def __enter__(self) -> Model:
        self._model.leases += 1
        return self._model

    def __exit__(self, *_: object) -> None:
        self._model.leases -= 1


class Registry:
    def __init__(self, models: Iterable[Model], force_include_usage: bool = False, replica: str = "") -> None:
        self.models = list(models)
        self.force_include_usage = force_include_usage  # OpenAI's streams report usage, whether asked to or not
        self.replica = replica  # the name of this server, if it is one of several

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for model in self.models for name in model.names))

    @property
    def engines(self) -> list[AsyncLLM]:
        return list(dict.fromkeys(model.llm for model in self.models))

    def name_of(self, llm: AsyncLLM) -> str:
        """The first name that an engine answers to."""
        return next(model.names[0] for model in self.models if model.llm is llm)

    def versions(self, name: str) -> list[Model]:
        models = [model for model in self.models if name in model.names]
        if not models:
            served = ", ".join(map(repr, self.names))
            raise UnknownModelError(f"the model {name[:200]!r} does not exist: this server has {served}", "model")
        return models

    def find(self, name: str | None = None, version: str = "") -> Model:
        """Look at a model without using it. No name means the first, and no version the highest."""
        name = name or self.models[0].names[0]
        models = [model for model in self.versions(name) if version in ("", model.version)]
        if not models:
            raise UnknownModelError(f"the model {name!r} has no version {version[:20]}", "model")
        return max(models, key=lambda model: int(model.version))

    async def lease(self, name: str | None = None, version: str = "") -> Lease:
        return Lease(self.find(name, version))

    async def lease_to_generate(self, name: str | None = None, version: str = "", priority: int = 0) -> Lease:
        """Raises OverloadedError while the engine is refusing such requests, which saves tokenising one in vain."""
        model = self.find(name, version)
        note_model(model.names[0])  # a refusal is the model's too
        model.llm.check_admission(priority)
        return Lease(model)
