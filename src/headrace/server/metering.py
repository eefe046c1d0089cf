"""Gives an HTTP request its bill, and holds it to its tenant's quotas."""

from collections.abc import Awaitable
from contextlib import ExitStack

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.errors import QuotaError
from headrace.protocols.failures import Failure, to_failure
from headrace.protocols.http import Exchange
from headrace.receipt import note_failure
from headrace.server.paths import is_worker_route
from headrace.server.refusals import error_form, refuse
from headrace.tenants import current_tenant
from headrace.tenants.account import Account
from headrace.tenants.caller import current_caller


async def metered(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    caller = current_caller.get()
    with ExitStack() as running:
        try:
            account = running.enter_context(caller.metered(int(caller.headers.get(b"content-length", 0))))
        except QuotaError as error:
            await _refuse(scope, send, to_failure(error))
            return
        if current_tenant.get().has_quota:
            send = _with_rate_limits(send, account)
        await app(scope, receive, send)


def _with_rate_limits(send: Send, account: Account) -> Send:
    def send_with_headers(message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message).update(account.headers())
        return send(message)

    return send_with_headers


async def _refuse(scope: Scope, send: Send, failure: Failure) -> None:
    """FastChat's clients read a failure from the body of a 200, which for a stream is a frame."""
    path = scope["path"]
    if not is_worker_route(path):
        await refuse(scope, send, failure)
        return
    note_failure(failure.status)
    form = error_form(path)
    if path.endswith("_stream"):
        headers = [(b"content-type", form.stream.content_type), *failure.headers]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": form.stream.event(form.body(failure))})
    else:
        await Exchange(scope, send).reply(form.body(failure), 200, failure.headers)
