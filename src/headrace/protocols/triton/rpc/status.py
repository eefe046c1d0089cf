"""What an error means over gRPC."""

from typing import Any, NoReturn, TypeAlias
from urllib.parse import unquote

import grpc

from headrace.protocols.failures import Failure

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    501: grpc.StatusCode.UNIMPLEMENTED,
    503: grpc.StatusCode.UNAVAILABLE,
}


async def abort(context: Context, failure: Failure) -> NoReturn:
    pushback = (("grpc-retry-pushback-ms", str(1000 * failure.retry_after)),) if failure.retry_after else ()
    await context.abort(
        _CODES.get(failure.status, grpc.StatusCode.INTERNAL), failure.message, (*pushback, *failure.rate_limits)
    )


def address_of(context: Context) -> str:
    """The client's. gRPC writes a peer as ipv4:127.0.0.1:5000, or ipv6:%5B::1%5D:5000."""
    _, _, address = unquote(context.peer()).partition(":")
    return address.rpartition(":")[0].strip("[]")
