"""What an error means over HTTP, in every protocol."""

import logging
import traceback
from typing import NamedTuple

from headrace.errors import (
    ContextOverflowError,
    EngineDeadError,
    HeadraceError,
    InvalidRequestError,
    NotStoredError,
    OverloadedError,
    QuotaError,
    UnknownModelError,
)
from headrace.printable import encodable

logger = logging.getLogger(__name__)


class BodyTooLargeError(InvalidRequestError):
    """The request's body is past the limit."""


class UnsupportedError(HeadraceError):
    """A route that the protocol has, and this server does not."""


class Failure(NamedTuple):
    """An error as its client may see it. Each protocol puts it in its own form."""

    status: int
    message: str
    param: str | None = None
    retry_after: int | None = None  # seconds
    overloaded: bool = False  # as against a 503 for an engine that is down
    overflow: bool = False  # as against any other 400
    rate_limits: tuple[tuple[str, str], ...] = ()  # OpenAI's headers

    @property
    def headers(self) -> list[tuple[bytes, bytes]]:
        headers = [(name.encode(), value.encode()) for name, value in self.rate_limits]
        if self.retry_after:
            headers.append((b"retry-after", b"%d" % self.retry_after))
        return headers


_RESTART_SECONDS = 2
_STATUSES = (
    (UnknownModelError, 404),
    (NotStoredError, 404),
    (BodyTooLargeError, 413),
    (InvalidRequestError, 400),
    (UnsupportedError, 501),
)


def to_failure(error: Exception) -> Failure:
    """An error that we did not raise on purpose goes to the log: cut short and escaped, as it may quote a user."""
    if not isinstance(error, HeadraceError):
        frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        logger.error("A request failed with %s: %.200a\n%s", type(error).__name__, str(error), frames)
        return Failure(500, "internal error: the server's log has the details")
    message = encodable(str(error))  # it may quote a file's name
    if isinstance(error, QuotaError):
        return Failure(429, message, retry_after=error.retry_after, rate_limits=tuple(error.headers.items()))
    if isinstance(error, OverloadedError):
        return Failure(503, message, retry_after=error.retry_after, overloaded=True)
    if isinstance(error, EngineDeadError):
        return Failure(503, message, retry_after=_RESTART_SECONDS)
    status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)
    return Failure(status, message, getattr(error, "param", None), overflow=isinstance(error, ContextOverflowError))


def plain_error(failure: Failure) -> object:
    """The form that Triton and Ollama share."""
    return {"error": failure.message}
