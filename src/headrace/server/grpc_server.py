"""The gRPC port, on the same event loop as the HTTP server."""

import logging
import os
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import grpc

from headrace.errors import ConfigError
from headrace.limits import MAX_BODY_BYTES, MAX_SILENCE_SECONDS
from headrace.protocols.triton.rpc.service import CHANGING_METHODS, HEALTH_METHODS, handlers
from headrace.protocols.triton.rpc.status import Context, abort, address_of
from headrace.registry import Registry
from headrace.server.operators import objection_to_change
from headrace.server.tls import Certificates
from headrace.tenants import current_tenant
from headrace.tenants.caller import Caller, current_caller
from headrace.tenants.roster import Roster

logger = logging.getLogger(__name__)

_UNTIL_CANCELLED_SECONDS = 86400  # the HTTP server decides how long the drain lasts
_OPTIONS = (
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),
    ("grpc.server_handshake_timeout_ms", 1000 * MAX_SILENCE_SECONDS),
    ("grpc.max_connection_idle_ms", 900 * MAX_SILENCE_SECONDS),  # with no call open; gRPC varies it by a tenth
    # Left to itself, gRPC would buffer ever more of a stream that we have stopped reading.
    ("grpc.http2.bdp_probe", 0),
)


@asynccontextmanager
async def serve_grpc(
    registry: Registry, address: str, roster: Roster, certificates: Certificates | None = None
) -> AsyncIterator[None]:
    server = grpc.aio.server(handlers=handlers(registry), interceptors=[_RequireKey(roster)], options=_OPTIONS)
    try:
        if certificates:
            port = server.add_secure_port(address, _credentials(certificates))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        raise ConfigError(f"gRPC cannot listen on {address}") from None
    await server.start()
    logger.info("Serving gRPC at %s:%d", address.rpartition(":")[0], port)
    try:
        yield
    finally:
        try:
            await server.stop(_UNTIL_CANCELLED_SECONDS)
        finally:
            await server.stop(None)


def _credentials(certificates: Certificates) -> grpc.ServerCredentials:
    def current() -> grpc.ServerCertificateConfiguration:
        """gRPC asks before each handshake."""
        pem = certificates.pem
        return grpc.ssl_server_certificate_configuration([(pem.key, pem.chain)], pem.authorities)

    checks_clients = certificates.tls.cert_reqs == ssl.CERT_REQUIRED
    return grpc.dynamic_ssl_server_credentials(current(), current, checks_clients)


class _RequireKey(grpc.aio.ServerInterceptor):
    def __init__(self, roster: Roster) -> None:
        self._roster = roster

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        headers = {os.fsencode(name): os.fsencode(value) for name, value in details.invocation_metadata}
        caller = Caller(self._roster, headers)
        if tenant := caller.tenant():
            current_caller.set(caller)
            current_tenant.set(tenant)  # each call has a task of its own, which runs its handler too
        elif details.method not in HEALTH_METHODS:
            return grpc.stream_stream_rpc_method_handler(_refuse)
        handler = await continuation(details)
        return _for_operators(handler) if details.method in CHANGING_METHODS else handler


def _for_operators(handler: Any) -> Any:
    async def answer(request: object, context: Context) -> object:
        if objection := objection_to_change(current_tenant.get(), address_of(context), current_caller.get().headers):
            await abort(context, objection)
        return await handler.unary_unary(request, context)

    return grpc.unary_unary_rpc_method_handler(answer, handler.request_deserializer)


async def _refuse(_: object, context: Context) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "Unauthorized")
