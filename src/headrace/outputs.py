"""What a request gives back, under vLLM's names."""

import time
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

import msgspec

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

FinishReason = Literal["stop", "length", "abort", "repetition"]


class Logprob(msgspec.Struct, gc=False):
    logprob: float
    rank: int  # 1 is the most likely token
    decoded_token: str


PositionLogprobs = dict[int, Logprob]  # the most likely tokens in order, then the actual one if it is not among them


class CompletionOutput(msgspec.Struct):
    """One choice. In a delta, `text`, `token_ids` and `logprobs` hold only what is new."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[PositionLogprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the stop string or id that matched; None for the model's own


class RequestMetrics(msgspec.Struct, gc=False):
    """Moments on the clock of `time.monotonic`, each None until it has come. All outputs of a request share one."""

    arrival_time: float
    first_scheduled_time: float | None = None  # known from the first token on
    first_token_time: float | None = None
    finished_time: float | None = None

    def note_first_token(self, queued_seconds: float) -> None:
        self.first_scheduled_time = self.arrival_time + queued_seconds
        self.first_token_time = time.monotonic()


class RequestOutput(msgspec.Struct):
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    metrics: RequestMetrics


class Pooled(msgspec.Struct):
    """The answer for several inputs, a row for each."""

    vectors: "NDArray[np.float32]"
    prompt_token_ids: list[list[int]]
    metrics: RequestMetrics
    cached_tokens: int = 0
    truncated: int = 0  # how many of the inputs were cut

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.prompt_token_ids))


class EmbeddingOutput(msgspec.Struct):
    embedding: list[float]


class ClassificationOutput(msgspec.Struct):
    probs: list[float]


class ScoringOutput(msgspec.Struct):
    score: float


Output = TypeVar("Output", EmbeddingOutput, ClassificationOutput, ScoringOutput)


class PoolingRequestOutput(msgspec.Struct, Generic[Output]):
    """The answer for one input."""

    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    finished: bool = True
