"""What `serve` says once it is ready."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from headrace.engine.messages import Ready
    from headrace.registry import Registry

ONLY_THIS_MACHINE = "Only this machine can connect; --host 0.0.0.0 lets other machines in."


def start_line(name: str, url: str, info: "Ready", replicas: int | None = None) -> str:
    engine = f"replicas: {replicas}, each with {info.description}" if replicas else info.description
    sizes = f"context of {info.max_model_len:,}"
    if info.kv_capacity_tokens:  # an encoder has no cache
        sizes = f"KV cache for {info.kv_capacity_tokens:,} tokens, {sizes}"
    return f"Serving {name} at {url}: {engine}; {sizes}"


def start_lines(registry: "Registry", url: str) -> list[str]:
    lines = [start_line(slot.name, url, slot.llm.info) for slot in registry.slots if slot.llm]
    if registry.machine:
        return [*lines, f"Serving the models of this machine at {url}: {len(registry.names)}, each loaded on demand"]
    waiting = [slot.name for slot in registry.slots if not slot.llm]
    return lines + [f"{name} does not fit beside the others, and will load on demand" for name in waiting]
