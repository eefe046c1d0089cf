"""What the routes that change a server's models have in common."""

from headrace.errors import InvalidRequestError
from headrace.registry import Registry


def refuse_with_replicas(registry: Registry, what: str) -> None:
    if registry.replica:
        raise InvalidRequestError(f"{what} cannot go with replicas: it would change only one of them")
