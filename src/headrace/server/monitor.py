"""The engines' part of what an operator can see, which `figures.py` completes."""

import logging

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headrace.metrics.load_log import LoadLog
from headrace.metrics.prefix_samples import by_model
from headrace.printable import encodable
from headrace.protocols.http import encode_json
from headrace.registry import Registry, Slot
from headrace.server.overview import view_of
from headrace.server.paths import DIAGNOSTICS, METRICS, OVERVIEW
from headrace.tenants import current_tenant

logger = logging.getLogger(__name__)

METRICS_TYPE = "text/plain; version=0.0.4"


def routes(registry: Registry) -> list[Route]:
    async def metrics(_: Request) -> Response:
        # Imported late: a server that nobody scrapes need not hold the library.
        from prometheus_client import Metric

        from headrace.metrics.prometheus import EngineCollector, loaded_gauge, render

        families: list[Metric] = []
        for slot in registry.slots:
            if slot.metrics:  # it outlasts the engine, so that no counter falls
                families += EngineCollector(slot.metrics, slot.name, slot.number or 0).collect()
                families.append(loaded_gauge(slot.name, slot.number or 0, slot.llm is not None))
        return Response(render(families), media_type=METRICS_TYPE)

    async def diagnostics(_: Request) -> Response:
        """Only of the caller's own prompts, even for the operator."""
        tenant = current_tenant.get().name
        body = by_model(
            (encodable(slot.name), slot.metrics.prefixes[tenant].diagnostics) for slot in registry.slots if slot.metrics
        )
        return Response(encode_json(body), media_type="application/json")

    async def overview(_: Request) -> Response:
        views = [view_of(slot.llm, slot.name, current_tenant.get()) for slot in registry.slots]
        return Response(encode_json(views), media_type="application/json")

    return [
        Route(METRICS, metrics),
        Route(DIAGNOSTICS, diagnostics, include_in_schema=False),
        Route(OVERVIEW, overview, include_in_schema=False),
    ]


def log_load(registry: Registry) -> None:
    """From now on. With several models, each engine's lines begin with its model's name."""

    def follow(slot: Slot) -> None:
        assert slot.llm
        heading = f"{slot.name}: " if len(registry.slots) > 1 else ""
        slot.llm.metrics.after_step = LoadLog(slot.llm.metrics, heading)

    def announce(slot: Slot) -> None:
        assert slot.llm
        logger.info(
            "Loaded %s: %s; context of %s", slot.name, slot.llm.info.description, f"{slot.llm.info.max_model_len:,}"
        )
        follow(slot)

    for slot in registry.slots:
        if slot.llm:
            follow(slot)
    registry.loader.after_load = announce
    registry.loader.after_failure = lambda slot, error: logger.error("%s did not load: %s", slot.name, error)
