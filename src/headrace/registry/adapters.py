"""Adapters as names in the registry. Each shares the engine of the model that it adapts."""

from collections.abc import Sequence

from msgspec.structs import replace

from headrace.errors import InvalidRequestError, UnknownModelError
from headrace.llm.async_llm import AsyncLLM
from headrace.registry.model import Adapter, Model
from headrace.registry.registry import Registry


def adapter_model(base: Model, names: Sequence[str], source: str, is_configured: bool = True) -> Model:
    """One that `is_configured` makes its model keep room for adapters."""
    if is_configured:
        base.slot.config = replace(base.slot.config, enable_lora=True)
    return Model(base.slot, names, base.version, Adapter(source), base.names[0], is_configured=is_configured)


def choose_base(models: Sequence[Model], name: str | None) -> Model:
    """With one model, any `name` will do: to vLLM it is only a label."""
    bases = [model for model in models if model.attachment is None]
    if len({model.names[0] for model in bases}) > 1:
        bases = [model for model in bases if name in (*model.names, *model.aliases, model.slot.config.model)]
    if not bases:
        raise InvalidRequestError("base_model_name must say which of the served models it adapts", "base_model_name")
    return bases[0]


async def load(registry: Registry, name: str, source: str, base_name: str | None, may_replace: bool) -> None:
    """The name moves only once the adapter has loaded. Requests that have the old one keep it."""
    await registry.look_for(base_name)
    async with registry.changing:
        old = [model for model in registry.models if name in model.names]
        if any(model.parent is None for model in old):
            raise InvalidRequestError(f"{name!r} is the name of a model", "lora_name")
        if old and not may_replace:
            raise InvalidRequestError(f"the adapter {name!r} is loaded already: load_inplace replaces it", "lora_name")
        enabled = [model for model in registry.models if model.slot.config.enable_lora]
        if not enabled:
            raise InvalidRequestError("this server takes no adapters: start it with --enable-lora")
        base = choose_base(registry.models if base_name else enabled, base_name or (old[0].parent if old else None))
        new = adapter_model(base, [name], source, is_configured=False)
        await registry.loader.lease(new)
        registry.give([*(model for model in registry.given if model not in old), new])


async def unload(registry: Registry, name: str) -> None:
    async with registry.changing:
        kept = [model for model in registry.given if model.parent is None or name not in model.names]
        if len(kept) == len(registry.given):
            raise UnknownModelError(f"no adapter has the name {name[:200]!r}", "lora_name")
        registry.give(kept)


async def adapted(registry: Registry, base: Model, name: str) -> AsyncLLM:
    """Only under a lease on `base`. An adapter of a Triton repository has its model's name before its own."""
    wanted = {name, *(f"{own}/{name}" for own in base.names)}
    for model in registry.models:
        is_its_own = model.slot is base.slot and model.parent in base.names and model.version == base.version
        if is_its_own and not wanted.isdisjoint(model.names):
            await registry.loader.attach(model)
            return model.llm
    raise InvalidRequestError(f"this model has no adapter {name[:200]!r}", "lora_name")
