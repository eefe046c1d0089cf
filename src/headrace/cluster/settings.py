"""What every replica is started with. Keys are not among it: they stay with the gateway."""

from collections.abc import Sequence
from dataclasses import dataclass

from headrace.config import EngineConfig
from headrace.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Settings:
    engine: EngineConfig
    replicas: int
    names: Sequence[str]
    adapters: Sequence[tuple[str, str]] = ()  # the name of each, and where every replica finds it
    chat_template: str | None = None  # its text
    force_include_usage: bool = False
    fastchat: tuple[str, str] | None = None  # the controller's URL, and the gateway's

    def __post_init__(self) -> None:
        if not isinstance(self.replicas, int) or self.replicas < 1:
            raise ConfigError(f"data_parallel_size must be a whole number of at least 1, not {self.replicas!r}")
        if self.engine.device.startswith("cuda:"):
            raise ConfigError(f"device cannot be {self.engine.device}: Ray chooses each replica's GPUs, so say cuda")
