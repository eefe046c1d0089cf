"""The errors that headrace raises on purpose. Each message is one line, fit to show to a user."""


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


class GenerationError(HeadraceError):
    """One request failed inside the engine. The others go on."""


class EngineDeadError(HeadraceError):
    """The engine's process has ended."""
