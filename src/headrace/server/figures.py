"""Completes `/metrics` and `/overview` with what only this process knows: tenants' usage, and HTTP's counts.

It asks the app for the engines' part, so it works alike in front of engines and in front of replicas.
"""

import asyncio
from functools import partial

import msgspec
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.errors import EngineDeadError
from headrace.findings.diagnose import diagnose_server
from headrace.findings.evidence import Finding
from headrace.metrics.traffic import TRAFFIC
from headrace.protocols.http import Endpoint, Exchange
from headrace.protocols.openai.routes import error_body
from headrace.server.log_relay import dropped_lines
from headrace.server.monitor import METRICS_TYPE
from headrace.server.overview import EngineView, Overview, TenantView
from headrace.server.own_requests import ask
from headrace.server.paths import DIAGNOSTICS, METRICS, OVERVIEW
from headrace.tenants import ANONYMOUS, current_tenant
from headrace.tenants.roster import Roster
from headrace.tenants.usage import Usage

_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "query_string", "headers")


class Figures:
    def __init__(self, app: ASGIApp, roster: Roster) -> None:
        self._app = app
        self._roster = roster

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["method"] == "GET":
            if scope["path"] == METRICS:
                app = Endpoint(partial(self._metrics, receive, send), error_body)
            elif scope["path"] == OVERVIEW:
                app = Endpoint(self._overview, error_body)
        await app(scope, receive, send)

    async def _metrics(self, receive: Receive, send: Send, exchange: Exchange) -> None:
        # Imported late: a server that nobody scrapes need not hold the library.
        from headrace.metrics.front_families import http_families, log_families, tenant_families
        from headrace.metrics.prometheus import render

        page = await self._ask(exchange.scope, METRICS)
        families = [*log_families(dropped_lines()), *http_families(TRAFFIC), *tenant_families(self._usages(), TRAFFIC)]
        await Response(page + render(families), media_type=METRICS_TYPE)(exchange.scope, receive, send)

    async def _overview(self, exchange: Exchange) -> None:
        scope = exchange.scope
        tenant = current_tenant.get()
        engines = msgspec.json.decode(await self._ask(scope, OVERVIEW), type=list[EngineView])
        findings = await self._findings(scope) if scope["query_string"] == b"findings" else None
        overview = Overview(
            tenant=tenant.label,
            is_operator=tenant.is_operator,
            engines=engines,
            tenants=[_tenant_view(name, usage) for name, usage in self._usages().items()],
            findings=findings,
        )
        await exchange.reply(overview, extra=[(b"cache-control", b"no-store")])

    async def _findings(self, scope: Scope) -> list[Finding]:
        """From the pages that `headrace doctor` reads, as far as the caller may see them."""
        from headrace.metrics.front_families import tenant_families
        from headrace.metrics.prometheus import render
        from headrace.metrics.snapshot import Snapshot

        page = render(tenant_families(self._usages(), TRAFFIC))
        if current_tenant.get().is_operator:
            page += await self._ask(scope, METRICS)
        snapshot = await asyncio.to_thread(Snapshot.parse, page.decode(), await self._ask(scope, DIAGNOSTICS))
        return diagnose_server(snapshot.evidence_since(Snapshot()))

    def _usages(self) -> dict[str, Usage]:
        """Even on an open `/metrics`, only an operator sees those of others."""
        tenant = current_tenant.get()
        return {} if tenant is ANONYMOUS else self._roster.usage_seen_by(tenant)

    async def _ask(self, scope: Scope, path: str) -> bytes:
        own_scope = {key: scope[key] for key in _SCOPE_KEYS} | {"path": path}
        status, body = await asyncio.create_task(ask(self._app, own_scope))  # what it does to the context stays there
        if status != 200:
            raise EngineDeadError("no engine is ready")
        return body


def _tenant_view(name: str, usage: Usage) -> TenantView:
    waits = TRAFFIC.first_tokens[name]
    return TenantView(name, usage, sum(waits.counts), waits.sum)
