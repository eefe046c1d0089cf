"""What every replica is started with."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from headrace.config import EngineConfig
from headrace.errors import ConfigError
from headrace.server.cors import Cors


@dataclass(frozen=True, kw_only=True)
class Settings:
    engine: EngineConfig
    replicas: int
    names: Sequence[str]
    chat_template: str | None = None  # its text
    api_keys: Sequence[str] = field(default=(), repr=False)
    open_worker_routes: bool = False
    cors: Cors = field(default_factory=Cors)
    fastchat: tuple[str, str] | None = None  # the controller's URL, and the gateway's

    def __post_init__(self) -> None:
        if not isinstance(self.replicas, int) or self.replicas < 1:
            raise ConfigError(f"data_parallel_size must be a whole number of at least 1, not {self.replicas!r}")
        if self.engine.device.startswith("cuda:"):
            raise ConfigError(f"device cannot be {self.engine.device}: Ray chooses each replica's GPUs, so say cuda")
