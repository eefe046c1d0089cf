"""Model names as Ollama's clients spell them: in any case, and with or without the default tag."""

from headrace.registry import Registry


def tagged(name: str) -> str:
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def served_name(registry: Registry, name: str) -> str:
    """The registry's spelling of a name, or the name itself if it has none."""
    if name in registry.names:
        return name
    wanted = _comparable(name)
    return next((served for served in registry.names if _comparable(served) == wanted), name)


def _comparable(name: str) -> str:
    return tagged(name).lower().removeprefix("library/")
