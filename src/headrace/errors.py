"""The errors that headrace raises on purpose. Each message is one line, fit to show to a user."""

from collections.abc import Iterator
from contextlib import contextmanager


class HeadraceError(Exception):
    """Base of every error that headrace raises on purpose."""


class ConfigError(HeadraceError, ValueError):
    """A setting is wrong, or cannot work on this machine."""


class CheckpointError(HeadraceError):
    """A model cannot be found, read or run. The message names the file and the cause."""


class InvalidRequestError(HeadraceError, ValueError):
    """A request is wrong; `param` names the field."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextOverflowError(InvalidRequestError):
    """A prompt leaves no room for an answer."""


class UnknownModelError(InvalidRequestError):
    """The request names a model that is not served here."""


class NotStoredError(InvalidRequestError):
    """The request names a response that is not kept here for its tenant."""


class GenerationError(HeadraceError):
    """One request failed inside the engine. The others go on."""


class OverloadedError(HeadraceError):
    """A request was refused before any work was done on it. Try again in `retry_after` seconds."""

    def __init__(self, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class QuotaError(OverloadedError):
    """A tenant has asked for more than the operator allows it. `headers` are OpenAI's, about its quotas."""

    def __init__(self, message: str, retry_after: int = 1, headers: dict[str, str] | None = None) -> None:
        super().__init__(message, retry_after)
        self.headers = headers or {}


class EngineDeadError(HeadraceError):
    """The engine's process has ended or hangs. Unless it was shut down, another is on its way."""


@contextmanager
def blaming(origin: object) -> Iterator[None]:
    """Say which file a wrong setting is in, if it is in one."""
    try:
        yield
    except ConfigError as error:
        if not origin:
            raise
        raise ConfigError(f"{origin}: {error}") from None
