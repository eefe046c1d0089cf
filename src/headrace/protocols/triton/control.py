"""Triton's explicit load and unload, the same over HTTP and gRPC. The server lets only an operator get here."""

import math

from headrace.errors import InvalidRequestError
from headrace.protocols.triton.metadata import check_named
from headrace.registry import Registry
from headrace.registry.reload import renew


async def load(registry: Registry, name: str, has_parameters: bool) -> None:
    """It stays until it is unloaded, or its room is needed. One that has changed is reloaded with no gap."""
    registry.check_is_alone("loading a model")
    if has_parameters:
        raise InvalidRequestError("a load takes no parameters: a model's settings and files come from the server's own")
    await renew(registry, check_named(name))
    for model in reversed(registry.versions(name)):  # the highest last, so that it is the one to stay
        model.slot.failures.forget()
        with await registry.loader.lease(model) as loaded:
            registry.loader.keep_alive(loaded.slot, math.inf)


async def unload(registry: Registry, name: str) -> None:
    """Returns once its requests have ended and its memory is free."""
    registry.check_is_alone("unloading a model")
    await registry.look_for(check_named(name))
    for model in registry.versions(name):
        await registry.loader.unload(model.slot)
