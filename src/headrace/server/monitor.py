"""What an operator can see: Prometheus's page, the samples that `headrace doctor` reads, and the log."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headrace.llm.async_llm import AsyncLLM
from headrace.metrics.load_log import LoadLog
from headrace.protocols.http import encode_json
from headrace.protocols.served_model import ServedModel
from headrace.protocols.triton.catalog import Catalog

if TYPE_CHECKING:
    from prometheus_client.registry import Collector


def routes(model: ServedModel, *collectors: "Collector") -> list[Route]:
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
async def watch_engines(catalog: Catalog) -> AsyncIterator[None]:
    """An engine is watched from its first use, and one that dies before any request must be restarted too."""
    for model in catalog.models:
        await model.is_ready()
    yield


def log_load(llm: AsyncLLM) -> None:
    llm.metrics.after_step = LoadLog(llm.metrics)
