"""The engines' part of what an operator can see, which `figures.py` completes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headrace.llm.async_llm import is_healthy
from headrace.metrics.load_log import LoadLog
from headrace.metrics.prefix_samples import newest_last
from headrace.protocols.http import encode_json
from headrace.registry import Registry
from headrace.server.overview import view_of
from headrace.server.paths import DIAGNOSTICS, METRICS, OVERVIEW
from headrace.tenants import current_tenant

METRICS_TYPE = "text/plain; version=0.0.4"


def routes(registry: Registry) -> list[Route]:
    async def metrics(_: Request) -> Response:
        # Imported late: a server that nobody scrapes need not hold the library.
        from prometheus_client import Metric

        from headrace.metrics.prometheus import EngineCollector, render

        families: list[Metric] = []
        for number, llm in enumerate(registry.engines):
            families += EngineCollector(llm.metrics, registry.name_of(llm), number).collect()
        return Response(render(families), media_type=METRICS_TYPE)

    async def diagnostics(_: Request) -> Response:
        """Only of the caller's own prompts, even for the operator."""
        samplers = [llm.metrics.prefixes[current_tenant.get().name] for llm in registry.engines]
        body = {
            "prefixes_sampled": sum(sampler.taken for sampler in samplers),
            "prefixes": newest_last([sampler.latest for sampler in samplers]),
        }
        return Response(encode_json(body), media_type="application/json")

    async def overview(_: Request) -> Response:
        views = [view_of(llm, registry.name_of(llm), current_tenant.get()) for llm in registry.engines]
        return Response(encode_json(views), media_type="application/json")

    return [
        Route(METRICS, metrics),
        Route(DIAGNOSTICS, diagnostics, include_in_schema=False),
        Route(OVERVIEW, overview, include_in_schema=False),
    ]


@asynccontextmanager
async def watch_engines(registry: Registry) -> AsyncIterator[None]:
    """An engine is watched from its first use, and one that dies before any request must be restarted too."""
    for llm in registry.engines:
        await is_healthy(llm)
    yield


def log_load(registry: Registry) -> None:
    """With several engines, each one's lines begin with its model's name."""
    engines = registry.engines
    for llm in engines:
        heading = f"{registry.name_of(llm)}: " if len(engines) > 1 else ""
        llm.metrics.after_step = LoadLog(llm.metrics, heading)
