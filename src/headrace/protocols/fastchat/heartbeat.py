"""Keeps a worker on its controller's list."""

import asyncio
import http.client
import logging
import urllib.request
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from headrace.errors import EngineDeadError, HeadraceError
from headrace.protocols.fastchat.routes import status
from headrace.protocols.http import encode_json
from headrace.protocols.parsing import parse_object
from headrace.registry import Registry

logger = logging.getLogger(__name__)

BEAT_SECONDS = 2  # FastChat's own workers wait 45; this keeps queue lengths fresh, and a restart's gap short
_TIMEOUT_SECONDS = 5


@asynccontextmanager
async def heartbeat(registry: Registry, controller: str, worker: str) -> AsyncIterator[None]:
    """Both addresses are base URLs. The controller may start later than we do, and may restart."""
    task = asyncio.create_task(_keep_registered(registry, controller, worker))
    try:
        yield
    finally:
        task.cancel()


async def _keep_registered(registry: Registry, controller: str, worker: str) -> None:
    listed: list[str] | None = None  # the names under which the controller knows us
    complained = False
    while True:
        try:
            await registry.check_health()
            names = registry.names
            # An entry from before we started may list other models, so we begin by registering.
            if listed != names or not await _beat(registry, controller, worker):
                listed = None
                await _register(registry, controller, worker)
            listed = names
            complained = False
        except EngineDeadError:  # silence is the only way off the list; the engine may be back by the next beat
            listed = None
        except (OSError, http.client.HTTPException, HeadraceError) as error:
            if not complained:
                logger.warning("The controller at %s does not answer, and will be tried again: %s", controller, error)
            complained = True
        await asyncio.sleep(BEAT_SECONDS)


async def _beat(registry: Registry, controller: str, worker: str) -> bool:
    """Whether the controller knows this worker."""
    beat = {"worker_name": worker, "queue_length": status(registry)["queue_length"]}
    reply = await _post(f"{controller}/receive_heart_beat", beat)
    return parse_object(reply).get("exist") is True


async def _register(registry: Registry, controller: str, worker: str) -> None:
    entry = {"worker_name": worker, "check_heart_beat": True, "worker_status": status(registry), "multimodal": False}
    await _post(f"{controller}/register_worker", entry)
    logger.info("Registered with the controller at %s as %s", controller, worker)


async def _post(url: str, body: dict[str, Any]) -> bytes:
    def post() -> bytes:
        request = urllib.request.Request(url, encode_json(body), {"content-type": "application/json"})
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            return bytes(response.read())

    return await asyncio.to_thread(post)
