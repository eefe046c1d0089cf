"""What an error means over gRPC."""

from typing import Any, NoReturn, TypeAlias

import grpc

from headrace.protocols.failures import Failure

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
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
