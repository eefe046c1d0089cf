"""When the request that this task serves reached the server, before it was read and tokenised."""

from contextvars import ContextVar

arrival_time: ContextVar[float] = ContextVar("arrival_time")  # on the clock of `time.monotonic`
