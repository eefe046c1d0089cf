"""Where the operator wants each request reported."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

logger = logging.getLogger(__name__)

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
            try:
                from headrace.server.traces import Traces
            except ImportError:  # traces change no answer, so a command line from vLLM still starts
                logger.warning("No traces are sent: for those, run `pip install '.[otel]'` in headrace's source folder")
            else:
                reporters.append(Traces(self.traces_endpoint).record)


def routes_in(text: str) -> list[str]:
    """vLLM takes them with commas between."""
    return [route.strip() for route in text.split(",")]
