"""What one request to the server came to. The layers that it passes fill this in, and the server reports it."""

from contextvars import ContextVar
from dataclasses import dataclass, fields

from headrace.sampling import SamplingParams


@dataclass(slots=True)
class Receipt:
    """It holds none of a prompt or an answer. Its tokens are on its bill, in `tenants/usage.py`."""

    id: str = ""
    model: str = ""  # the first name of the model that it used
    failure_status: int | None = None  # also where the reply's own status is 200, as in a stream that has begun

    # A request may run as several in the engine. These are of the first that got a token.
    params: SamplingParams | None = None
    queue_seconds: float | None = None
    first_token_seconds: float | None = None

    def catch_up(self, other: "Receipt") -> None:
        """Take over the same request's receipt in another process."""
        for field in fields(self):
            setattr(self, field.name, getattr(other, field.name))


current_receipt: ContextVar[Receipt | None] = ContextVar("current_receipt", default=None)
# When the request reached the server, before it was read and tokenised. On the clock of `time.monotonic`.
arrival_time: ContextVar[float] = ContextVar("arrival_time")


def note_model(name: str) -> None:
    if receipt := current_receipt.get():
        receipt.model = name


def note_failure(status: int) -> None:
    if receipt := current_receipt.get():
        receipt.failure_status = status
