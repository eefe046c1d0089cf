"""The outermost layer: it makes each HTTP request a visit, and puts its id in the reply."""

from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.metrics.visit import Visit
from headrace.protocols.http import BODY_SEND
from headrace.registry import Registry
from headrace.server.access import Access
from headrace.server.app import routes
from headrace.server.figures import Figures
from headrace.server.guard import Guard
from headrace.server.lobby import Lobby
from headrace.server.paths import LIVE
from headrace.tenants import ANONYMOUS, current_tenant

_METHODS = frozenset(["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"])
_OTHER = "other"


class Reception:
    """All that lies between a socket and `app`, which is the engines' or the replicas'."""

    def __init__(self, app: ASGIApp, access: Access, proxy_echoes_id: bool = False) -> None:
        self._proxy_echoes_id = proxy_echoes_id
        self._app = Lobby(Guard(Figures(app, access.roster), access))
        table = routes(Registry([]))  # requests come before the models do, or go to replicas
        self._plain_paths = {LIVE, *(route.path for route in table if not route.param_convertors)}
        self._patterns = [route for route in table if route.param_convertors]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method = scope["method"] if scope["method"] in _METHODS else _OTHER
        client, _ = scope.get("client") or ("", 0)
        visit = Visit(method, self._route_of(scope["path"]), client, dict(scope["headers"]))
        current_tenant.set(ANONYMOUS)  # until the guard has seen its key
        scope[BODY_SEND] = send
        own_headers = [] if self._proxy_echoes_id else [(b"x-request-id", visit.receipt.id.encode())]
        with visit:
            await self._app(scope, receive, _Reply(visit, own_headers, send).send)

    def _route_of(self, path: str) -> str:
        if path in self._plain_paths:
            return path
        return next((route.path_format for route in self._patterns if route.path_regex.match(path)), _OTHER)


class _Reply:
    """Sees a reply's head and its end. What lies between goes past it, so a stream's tokens cost nothing here."""

    def __init__(self, visit: Visit, own_headers: list[tuple[bytes, bytes]], send: Send) -> None:
        self._visit = visit
        self._own_headers = own_headers
        self._send = send
        self._status = 0

    def send(self, message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            self._status = message["status"]
            message = {**message, "headers": [*message.get("headers", ()), *self._own_headers]}
        elif not message.get("more_body"):
            self._visit.status = self._status
        return self._send(message)
