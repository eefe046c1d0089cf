"""The sampling fields that vLLM takes on each of its generating routes."""

import math
from typing import Any

from headrace.llm.async_llm import AsyncLLM
from headrace.protocols.body import ModelRequest
from headrace.sampling import RepetitionDetectionParams, SamplingParams


class SamplingFields(ModelRequest, kw_only=True):
    """They go to `SamplingParams` under the same names, which checks their ranges."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[int, float] | None = None
    bad_words: list[str] | None = None
    allowed_token_ids: list[int] | None = None
    repetition_detection: RepetitionDetectionParams | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None

    def params_with(self, llm: AsyncLLM, default_max_tokens: int | None, **own: Any) -> SamplingParams:
        """`own` holds the fields that the route works out. Whatever is None falls back on the model's defaults."""
        fields = {name: getattr(self, name) for name in _PASSED_ON}
        fields["stop"] = self.stop or None
        fields["logit_bias"] = self.logit_bias and {token: _clamp(bias) for token, bias in self.logit_bias.items()}
        given = {name: value for name, value in (fields | own).items() if value is not None}
        defaults: dict[str, Any] = {"max_tokens": default_max_tokens}
        defaults |= llm.sampling_defaults | llm.modelfile.sampling_defaults
        return SamplingParams(**defaults | given)


_PASSED_ON = [name for name in SamplingFields.__struct_fields__ if name not in ModelRequest.__struct_fields__]


def _clamp(bias: float) -> float:
    """Clients ban a token with any large negative number."""
    return bias if math.isnan(bias) else max(-100.0, min(bias, 100.0))
