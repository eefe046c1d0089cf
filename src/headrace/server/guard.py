"""The door that every HTTP request comes through: it is refused here, or goes on as some tenant's."""

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.protocols.failures import Failure
from headrace.server.access import Access
from headrace.server.browsers import Browsers
from headrace.server.metering import metered
from headrace.server.operators import objection_to_change
from headrace.server.paths import METRICS, changes_models, is_health_check, is_metered, is_worker_route
from headrace.server.refusals import is_anthropic_route, refuse
from headrace.tenants import ANONYMOUS, SOLE_TENANT, current_tenant
from headrace.tenants.caller import Caller, current_caller
from headrace.tenants.usage import Bill, current_bill

_UNAUTHORIZED = JSONResponse({"error": "Unauthorized"}, 401, {"www-authenticate": "Bearer"})
_WRONG_KEY = Failure(401, "the API key is missing or wrong")
_OPERATOR_ONLY = Failure(
    403, "/metrics needs the operator's key (the first --api-key, or see --tenants), or --open-metrics"
)


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access
        self._roster = access.roster
        self._browsers = Browsers(access)
        self._admit_with_cors = self._browsers.with_cors(self._admit)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        tenant = self._roster.tenant_of(headers) or ANONYMOUS
        current_tenant.set(tenant)  # always, as a task can inherit that of the connection's last request
        current_bill.set(Bill())
        current_caller.set(Caller(self._roster, headers))

        needs_no_key = tenant is SOLE_TENANT or (tenant is ANONYMOUS and self._is_opened(scope["path"]))
        objection = self._browsers.objection(scope, headers) if needs_no_key else None
        if objection:
            await refuse(scope, send, Failure(403, objection))
        elif b"origin" in headers:
            await self._admit_with_cors(scope, receive, send)
        else:  # not from a page, so its tokens need not pass through the middleware
            await self._admit(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        tenant = current_tenant.get()
        if tenant.is_operator or self._is_opened(scope["path"]):
            await self._serve(scope, receive, send)
        elif tenant is ANONYMOUS and scope["method"] != "OPTIONS" and not is_health_check(scope):
            await _refuse_key(scope, receive, send)
        elif scope["path"].rstrip("\n") == METRICS:  # in older Starlettes, a route matches with a line end after it
            await refuse(scope, send, _OPERATOR_ONLY)
        else:
            await self._serve(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        objection = _objection_to_change(scope) if changes_models(scope) else None
        if objection:
            await refuse(scope, send, objection)
        elif is_metered(scope):
            await metered(self._app, scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _is_opened(self, path: str) -> bool:
        """Whether the operator has opened this route to callers without a key."""
        if path == METRICS:
            return self._access.open_metrics
        return self._access.open_worker_routes and is_worker_route(path)


def _objection_to_change(scope: Scope) -> Failure | None:
    client, _ = scope.get("client") or ("", 0)
    return objection_to_change(current_tenant.get(), client, current_caller.get().headers)


async def _refuse_key(scope: Scope, receive: Receive, send: Send) -> None:
    """vLLM's answer, except to Anthropic's clients, which read an error's type."""
    if is_anthropic_route(scope["path"]):
        await refuse(scope, send, _WRONG_KEY, (b"www-authenticate", b"Bearer"))
    else:
        await _UNAUTHORIZED(scope, receive, send)
