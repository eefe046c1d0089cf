"""The sampling fields that vLLM takes on each of its generating routes."""

import math
from typing import Annotated, Any

from headrace.llm.async_llm import AsyncLLM
from headrace.protocols.body import ModelRequest
from headrace.protocols.meanings import means
from headrace.sampling import RepetitionDetectionParams, SamplingParams


class SamplingFields(ModelRequest, kw_only=True):
    """They go to `SamplingParams` under the same names, which checks their ranges."""

    temperature: Annotated[float | None, means("From 0, which is greedy, to 2")] = None
    top_k: Annotated[int | None, means("Draw from this many tokens; 0 and -1 are off")] = None
    top_p: Annotated[float | None, means("Draw from the likeliest tokens that add up to this")] = None
    min_p: Annotated[float | None, means("Drop tokens below this share of the likeliest")] = None
    presence_penalty: Annotated[float | None, means("From -2 to 2, against tokens that have come")] = None
    frequency_penalty: Annotated[float | None, means("From -2 to 2, for each time that they have")] = None
    repetition_penalty: Annotated[float | None, means("From 0.001 to 1000; counts the prompt too")] = None
    seed: Annotated[int | None, means("Makes the answer repeatable; -1 is none")] = None
    min_tokens: Annotated[int | None, means("No end token or stop counts before this many")] = None
    stop: Annotated[str | list[str] | None, means("Text that ends the answer")] = None
    stop_token_ids: Annotated[list[int] | None, means("End tokens beside the model's own")] = None
    ignore_eos: Annotated[bool | None, means("Run past the model's own end tokens")] = None
    logit_bias: Annotated[dict[int, float] | None, means("By token id; clamped to ±100")] = None
    bad_words: Annotated[list[str] | None, means("Words that are never written")] = None
    allowed_token_ids: Annotated[list[int] | None, means("The only tokens that may be written")] = None
    repetition_detection: Annotated[RepetitionDetectionParams | None, means("End an answer that loops")] = None
    skip_special_tokens: Annotated[bool | None, means("Leave special tokens out of the text")] = None
    include_stop_str_in_output: Annotated[bool | None, means("Keep the stop string or token in the text")] = None

    def params_with(self, llm: AsyncLLM, default_max_tokens: int | None, **own: Any) -> SamplingParams:
        """`own` holds the fields that the route works out. Whatever is None falls back on the model's defaults."""
        fields = {name: getattr(self, name) for name in _PASSED_ON}
        fields["stop"] = self.stop or None
        fields["logit_bias"] = self.logit_bias and {token: _clamp(bias) for token, bias in self.logit_bias.items()}
        given = {name: value for name, value in (fields | own).items() if value is not None}
        defaults: dict[str, Any] = {"max_tokens": default_max_tokens, **llm.sampling_defaults}
        return SamplingParams(**defaults | given)


_PASSED_ON = [name for name in SamplingFields.__struct_fields__ if name not in ModelRequest.__struct_fields__]


def _clamp(bias: float) -> float:
    """Clients ban a token with any large negative number."""
    return bias if math.isnan(bias) else max(-100.0, min(bias, 100.0))
