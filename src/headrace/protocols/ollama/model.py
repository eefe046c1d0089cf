"""A served model as Ollama's clients know it: its names, what it can do, and how long it stays loaded."""

from headrace.learning.recipe import labeller_of
from headrace.protocols.http import Exchange
from headrace.protocols.ollama.body import Body
from headrace.registry import Model, Registry
from headrace.registry.description import Description


class OllamaModel:
    """Only under a lease."""

    def __init__(self, registry: Registry, served: Model) -> None:
        self.served = served
        self.llm = served.llm
        self.labeller = labeller_of(registry, served)
        self.capabilities = Description.of(self.llm).capabilities


async def served_name(registry: Registry, name: str) -> str:
    """On these routes every model answers to Ollama's spellings."""
    await registry.look_for(name)
    return registry.spelling_of(name)


async def hold_model(registry: Registry, exchange: Exchange, request: Body, to_generate: bool) -> OllamaModel:
    """The model that a request names, leased until its handler ends."""
    stay_seconds = request.stay_seconds
    lease = registry.lease_to_generate if to_generate else registry.lease
    model = exchange.hold(await lease(await served_name(registry, request.model)))
    if stay_seconds is not None:
        registry.loader.keep_alive(model.slot, stay_seconds)
    return OllamaModel(registry, model)


async def load_or_unload(registry: Registry, exchange: Exchange, request: Body) -> str:
    """What a request with nothing to answer asks for. Gives its `done_reason`."""
    if request.stay_seconds != 0:
        model = await hold_model(registry, exchange, request, to_generate=False)
        await model.llm.check_health()
        return "load"
    slot = registry.find(await served_name(registry, request.model)).slot
    registry.loader.keep_alive(slot, 0)
    if slot.keep_alive == 0 and not slot.leases:
        await registry.loader.unload(slot)
    return "unload"
