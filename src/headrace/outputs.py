"""What a request gives back, under vLLM's names."""

from typing import Literal

import msgspec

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


class RequestOutput(msgspec.Struct):
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    metrics: RequestMetrics
