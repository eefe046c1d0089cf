"""What an operator can see: Prometheus's page, the samples that `headrace doctor` reads, and the log."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headrace.llm.async_llm import AsyncLLM, is_healthy
from headrace.metrics.load_log import LoadLog
from headrace.protocols.http import encode_json
from headrace.registry import Registry

if TYPE_CHECKING:
    from prometheus_client.registry import Collector


def routes(registry: Registry, *collectors: "Collector") -> list[Route]:
    model = registry.find()
    recorder = model.llm.metrics

    async def metrics(_: Request) -> Response:
        # Imported late: a server that nobody scrapes need not hold the library.
        from prometheus_client import generate_latest

        from headrace.metrics.prometheus import EngineCollector

        page = b"".join(map(generate_latest, [EngineCollector(recorder, model.names[0]), *collectors]))
        return Response(page, media_type="text/plain; version=0.0.4")

    async def diagnostics(_: Request) -> Response:
        body = {"prefixes_sampled": recorder.prefixes.taken, "prefixes": list(recorder.prefixes.latest)}
        return Response(encode_json(body), media_type="application/json")

    return [Route("/metrics", metrics), Route("/diagnostics", diagnostics)]


@asynccontextmanager
async def watch_engines(registry: Registry) -> AsyncIterator[None]:
    """An engine is watched from its first use, and one that dies before any request must be restarted too."""
    for llm in registry.engines:
        await is_healthy(llm)
    yield


def log_load(llm: AsyncLLM) -> None:
    llm.metrics.after_step = LoadLog(llm.metrics)
