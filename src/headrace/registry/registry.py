"""The names, and what each stands for."""

import asyncio
from collections.abc import Callable, Iterable, Sequence

from headrace.errors import InvalidRequestError, UnknownModelError
from headrace.llm.async_llm import AsyncLLM, is_healthy
from headrace.receipt import note_model
from headrace.registry.loader import Lease, Loader
from headrace.registry.machine import Machine
from headrace.registry.model import Model
from headrace.registry.names import comparable
from headrace.registry.slot import Slot, download
from headrace.settings.speculation import useless_speculation
from headrace.tenants import current_tenant

_MOST_NAMES_IN_AN_ERROR = 20


class Registry:
    def __init__(
        self,
        models: Iterable[Model],
        loader: Loader | None = None,
        machine: Machine | None = None,
        force_include_usage: bool = False,
        replica: str = "",
    ) -> None:
        """With a `machine`, whatever is stored on it is served beside `models`."""
        self.loader = loader or Loader()
        self.machine = machine
        self.force_include_usage = force_include_usage  # OpenAI's streams report usage, whether asked to or not
        self.replica = replica  # the name of this server, if it is one of several
        self.models: list[Model] = []  # those that were given, and then those that were found
        self.given: list[Model] = []
        self.read_wanted: Callable[[], Sequence[Model]] = list  # what the operator's files say now; it may block
        self.changing = asyncio.Lock()  # held by whoever takes a while to change the given models
        self._found: list[Model] = []
        self.give(models)
        for slot in self.slots:
            if slot.llm:
                self.loader.adopt(slot)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for model in self.models if model.is_listed for name in model.names))

    @property
    def slots(self) -> list[Slot]:
        return list(dict.fromkeys(model.slot for model in self.models))

    @property
    def engines(self) -> list[AsyncLLM]:
        """Those that are loaded."""
        return [slot.llm for slot in self.slots if slot.llm]

    def give(self, models: Iterable[Model]) -> None:
        """In place of those that were given. An engine that loses its last name ends once its requests have."""
        before = self.slots
        self.given = list(models)
        taken = {comparable(name) for model in self.given for name in model.names}
        self.models = self.given + [model for model in self._found if comparable(model.names[0]) not in taken]
        self.models.sort(key=lambda model: model.parent is not None)  # so that no adapter is the first
        for model in reversed(self.models):
            model.slot.name = model.names[0]
            model.slot.is_retired = False
        for slot in set(before).difference(self.slots):
            self.loader.retire(slot)

    async def refresh(self) -> None:
        """See what the machine has gained and lost."""
        if self.machine:
            self._found = await self.machine.models()
            self.give(self.given)

    async def look_for(self, name: str | None) -> None:
        """Another program may just have downloaded it, or replaced or deleted one that is not loaded."""
        if self.machine is None:
            return
        models = self._answering_to(self.spelling_of(name or self._first_name()))
        if not any(model.slot.llm or model.slot.loading for model in models):
            await self.refresh()

    def spelling_of(self, name: str) -> str:
        """Ours for a name that one of Ollama's clients has spelt, or the name itself if no model has it."""
        if self._answering_to(name):
            return name
        wanted = comparable(name)
        aliases = [alias for model in self.models for alias in model.aliases]
        return next((each for each in (*self.names, *aliases) if comparable(each) == wanted), name)

    def versions(self, name: str) -> list[Model]:
        """Names are exact, as in vLLM, but a model from Ollama's store also answers to Ollama's spellings."""
        models = self._answering_to(name)
        if not models:
            models = [model for model in self._answering_to(self.spelling_of(name)) if model.slot.is_from_ollama]
        if not models:
            raise UnknownModelError(f"the model {name[:200]!r} does not exist: {self._offer()}", "model")
        return models

    def find(self, name: str | None = None, version: str = "") -> Model:
        """Look at a model without loading it. No name means the first, and no version the highest."""
        name = name or self._first_name()
        models = [model for model in self.versions(name) if version in ("", model.version)]
        if not models:
            raise UnknownModelError(f"the model {name!r} has no version {version[:20]}", "model")
        return max(models, key=lambda model: int(model.version))

    async def lease(self, name: str | None = None, version: str = "") -> Lease:
        """Loads the model if need be. Enter the lease at once, and end it before you ask for another."""
        await self.look_for(name)
        model = self.find(name, version)
        note_model(model.names[0])  # a refusal is the model's too
        return await self.loader.lease(model)

    async def lease_to_generate(self, name: str | None = None, version: str = "", priority: int = 0) -> Lease:
        """A refusal here saves tokenising a request in vain."""
        lease = await self.lease(name, version)
        lease.model.check_can_generate(priority)
        return lease

    async def start(self) -> None:
        """Load the models that are not on demand, as far as they fit. Attachments are made ready in any case."""
        for model in self.given:
            if model.slot.on_demand:
                await download(model.slot)
        await self.refresh()
        await self.loader.plan(self.slots, is_open_ended=self.machine is not None)
        for model in self.given:
            if model.attachment or (not model.slot.on_demand and await self.loader.has_room_for(model.slot)):
                await self.loader.lease(model)
        self._check_speculation()

    async def check_health(self) -> None:
        """Raises EngineDeadError if every model's engine is down. While there is one to ask, the server is of use."""
        for slot in self.slots:
            if slot.llm is None or await is_healthy(slot.llm):
                return
        for llm in self.engines:
            await llm.check_health()

    def check_is_alone(self, change: str) -> None:
        """Before a request changes the models."""
        if self.replica:
            raise InvalidRequestError(f"{change} cannot go with replicas: it would change only one of them")

    def visible_load(self) -> int:
        """The sequences that run or wait. Only an operator sees others', whose coming and going times their answers."""
        tenant = current_tenant.get()
        if tenant.is_operator:
            return sum(llm.stats.running + llm.metrics.waiting for llm in self.engines)
        return sum(llm.sequences_of(tenant.name) for llm in self.engines)

    def _check_speculation(self) -> None:
        """Models share flags, so it is enough that one can use it. One that is not loaded yet may."""
        slots = [*self.slots, self.machine.pattern] if self.machine else self.slots
        asked = [slot for slot in slots if slot.config.asks_to_speculate]
        if asked and all(slot.llm and not slot.llm.generates for slot in asked):
            raise useless_speculation(asked[0].config, (slot.name for slot in asked))

    def _answering_to(self, name: str) -> list[Model]:
        named = [model for model in self.models if name in model.names]
        return named or [model for model in self.models if name in model.aliases]

    def _first_name(self) -> str:
        return self.models[0].names[0] if self.models else ""

    def _offer(self) -> str:
        names = self.names
        offer = f"this server has {', '.join(map(repr, names[:_MOST_NAMES_IN_AN_ERROR])) or 'none'}"
        if len(names) > _MOST_NAMES_IN_AN_ERROR:
            offer += " and more"
        return f"{offer}; `headrace pull` gets another" if self.machine else offer
