"""What Triton's routes and RPCs say of the models, in the form of its JSON and with the names of its messages."""

from headrace import __version__
from headrace.errors import UnknownModelError
from headrace.llm.async_llm import is_healthy
from headrace.protocols import Json
from headrace.protocols.triton import tensors
from headrace.protocols.triton.statistics import statistics_of
from headrace.registry import Model, Registry

SERVER_METADATA = {
    "name": "headrace",
    "version": __version__,
    "extensions": ["model_repository", "model_configuration", "parameters", "statistics"],
}
DECOUPLED = "the model is decoupled, so it answers only generate, generate_stream and ModelStreamInfer"


def check_named(name: str) -> str:
    """Other protocols take no name to mean the first model. Triton does not."""
    if not name:
        raise UnknownModelError("the model's name is missing", "model")
    return name


async def is_server_ready(registry: Registry) -> bool:
    return all([await is_healthy(llm) for llm in registry.engines])


async def is_model_ready(registry: Registry, name: str, version: str) -> bool:
    try:
        model = registry.find(check_named(name), version)
    except UnknownModelError:
        return False
    return model.is_loaded and await is_healthy(model.llm)


def model_metadata(registry: Registry, name: str, version: str) -> Json:
    return {
        "name": name,
        "versions": [model.version for model in _versions(registry, name, version)],
        "platform": "vllm",
        "inputs": tensors.as_metadata(tensors.INPUTS),
        "outputs": tensors.as_metadata(tensors.OUTPUTS),
    }


def model_config(registry: Registry, name: str, version: str) -> Json:
    registry.find(check_named(name), version)
    return {
        "name": name,
        "platform": "",
        "backend": "vllm",
        "max_batch_size": 0,
        "input": tensors.config_inputs(),
        "output": tensors.config_outputs(),
        "model_transaction_policy": {"decoupled": True},
    }


def model_statistics(registry: Registry, name: str, version: str) -> Json:
    """Without a name, of every model."""
    named = [(name, model) for model in _versions(registry, name, version)] if name else _every_name(registry)
    return {
        "model_stats": [
            {"name": name, "version": model.version} | statistics_of(model, name).json() for name, model in named
        ]
    }


async def repository_index(registry: Registry, only_ready: bool) -> list[Json]:
    await registry.refresh()
    index = []
    for name, model in _every_name(registry):
        state = await _state(model)
        if state["state"] == "READY" or not only_ready:
            index.append({"name": name, "version": model.version} | state)
    return index


async def _state(model: Model) -> Json:
    if model.is_loaded:
        return {"state": "READY" if await is_healthy(model.llm) else "UNAVAILABLE"}
    if model.slot.loading:
        return {"state": "LOADING"}
    if model.slot.unloading:
        return {"state": "UNLOADING"}
    return {"state": "UNAVAILABLE", "reason": "unloaded"}


def _versions(registry: Registry, name: str, version: str) -> list[Model]:
    return [registry.find(check_named(name), version)] if version else registry.versions(name)


def _every_name(registry: Registry) -> list[tuple[str, Model]]:
    return [(name, model) for model in registry.models if model.is_listed for name in model.names]
