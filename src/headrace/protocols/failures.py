"""What an error means over HTTP, in every protocol."""

import logging
from typing import NamedTuple

from headrace.errors import EngineDeadError, HeadraceError, InvalidRequestError

logger = logging.getLogger(__name__)


class UnknownModelError(InvalidRequestError):
    """The request names a model that is not served here."""


class BodyTooLargeError(InvalidRequestError):
    """The request's body is past the limit."""


class UnsupportedError(HeadraceError):
    """A route that the protocol has, and this server does not."""


class Failure(NamedTuple):
    """An error as its client may see it. Each protocol puts it in its own form."""

    status: int
    message: str
    param: str | None = None


_STATUSES = (
    (UnknownModelError, 404),
    (BodyTooLargeError, 413),
    (InvalidRequestError, 400),
    (UnsupportedError, 501),
    (EngineDeadError, 503),
)


def to_failure(error: Exception) -> Failure:
    """An error that we did not raise on purpose goes to the log, and its text stays there."""
    if not isinstance(error, HeadraceError):
        logger.error("A request failed", exc_info=error)
        return Failure(500, "internal error: the server's log has the details")
    status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)
    message = str(error).encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
    return Failure(status, message, getattr(error, "param", None))


def plain_error(failure: Failure) -> object:
    """The form that Triton and Ollama share."""
    return {"error": failure.message}
