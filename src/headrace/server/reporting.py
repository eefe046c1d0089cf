"""Where the operator wants each request reported."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

LogFormat = Literal["text", "json", "off"]


@dataclass(frozen=True, kw_only=True)
class Reporting:
    access_log: LogFormat = "off"
    unlogged_routes: Sequence[str] = ()
    traces_endpoint: str | None = None

    def start(self) -> None:
        """For the rest of this process's life. Only what is asked for is imported."""
        from headrace.metrics.visit import reporters

        if self.access_log != "off":
            from headrace.server.access_log import AccessLog

            reporters.append(AccessLog(self.access_log, self.unlogged_routes).write)
        if self.traces_endpoint is not None:
            from headrace.server.traces import Traces

            reporters.append(Traces(self.traces_endpoint).record)


def routes_in(text: str) -> list[str]:
    """vLLM takes them with commas between."""
    return [route.strip() for route in text.split(",")]
