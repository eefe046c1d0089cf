"""What `serve` says once it is ready."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from headrace.engine.messages import Ready

ONLY_THIS_MACHINE = "Only this machine can connect; --host 0.0.0.0 lets other machines in."


def start_line(name: str, url: str, info: "Ready", replicas: int | None = None) -> str:
    engine = f"replicas: {replicas}, each with {info.description}" if replicas else info.description
    sizes = f"KV cache for {info.kv_capacity_tokens:,} tokens, context of {info.max_model_len:,}"
    return f"Serving {name} at {url}: {engine}; {sizes}"
