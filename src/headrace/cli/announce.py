"""What `serve` says once it is ready."""

import logging
import socket
from typing import TYPE_CHECKING

from headrace.server.listener import ip_of

if TYPE_CHECKING:
    from headrace.engine.messages import Ready

logger = logging.getLogger(__name__)


def announce_model(name: str, url: str, info: "Ready", replicas: int | None = None) -> None:
    engine = f"replicas: {replicas}, each with {info.description}" if replicas else info.description
    sizes = f"KV cache for {info.kv_capacity_tokens:,} tokens, context of {info.max_model_len:,}"
    logger.info("Serving %s at %s: %s; %s", name, url, engine, sizes)


def announce_reach(listener: socket.socket) -> None:
    if ip_of(listener).is_loopback:
        logger.info("Only this machine can connect; --host 0.0.0.0 lets other machines in.")
