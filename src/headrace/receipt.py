"""What one request to the server came to. The layers that it passes fill this in, and the server reports it."""

from contextvars import ContextVar
from dataclasses import dataclass

from headrace.sampling import SamplingParams


@dataclass(slots=True)
class Receipt:
    """It holds none of a prompt or an answer. A request may run as several in the engine, and their counts add up."""

    id: str = ""
    model: str = ""  # the first name of the model that it used
    failure_status: int | None = None  # also where the reply's own status is 200, as in a stream that has begun
    refusal: str = ""  # the limit that refused it

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0

    # Of the first that got a token.
    params: SamplingParams | None = None
    queue_seconds: float | None = None
    first_token_seconds: float | None = None


current_receipt: ContextVar[Receipt | None] = ContextVar("current_receipt", default=None)
