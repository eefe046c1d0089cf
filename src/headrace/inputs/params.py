"""Sampling settings as far as they depend on the model."""

import copy
import logging
from collections.abc import Mapping
from typing import Any

from headrace.checks import check_integer
from headrace.errors import ConfigError, InvalidRequestError
from headrace.sampling import SamplingParams

logger = logging.getLogger(__name__)

_GREEDY_BELOW = 1e-5  # dividing logits by less would overflow
_DEFAULT_FIELDS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "repetition_penalty": "repetition_penalty",
    "skip_special_tokens": "skip_special_tokens",
    "max_new_tokens": "max_tokens",
}


def sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `SamplingParams` that a model's generation_config.json sets."""
    defaults = {}
    for key, field in _DEFAULT_FIELDS.items():
        if (value := generation_config.get(key)) is None:
            continue
        try:
            SamplingParams(**{field: value})
        except InvalidRequestError as error:
            logger.warning("Ignoring %s in generation_config.json: %s", key, error)
        else:
            defaults[field] = value
    return defaults


def check_override(override: Mapping[str, Any]) -> None:
    """A model's own file may hold anything, but what the operator asks for must take effect."""
    for key, value in override.items():
        if key not in _DEFAULT_FIELDS:
            raise ConfigError(f"override_generation_config cannot set {key!r}, only {', '.join(_DEFAULT_FIELDS)}")
        try:
            SamplingParams(**{} if value is None else {_DEFAULT_FIELDS[key]: value})
        except InvalidRequestError as error:
            raise ConfigError(f"override_generation_config is wrong: {error}") from None


def fit_params(params: SamplingParams, room: int, vocabulary_size: int, max_logprobs: int) -> SamplingParams:
    """A checked copy for the engine: at most `room` tokens, and one spelling for each "off"."""
    if not isinstance(params, SamplingParams):
        raise InvalidRequestError(f"sampling_params must be a SamplingParams, not {params!r}", "sampling_params")
    params.validate()  # again, as fields can be assigned
    for name in ("logit_bias", "stop_token_ids", "logprob_token_ids"):
        for token in getattr(params, name) or ():
            check_integer(name, token, 0, vocabulary_size - 1)
    for name in ("logprobs", "prompt_logprobs"):
        check_integer(name, getattr(params, name) or 0, 0, min(max_logprobs, vocabulary_size))

    fitted = copy.copy(params)
    fitted.max_tokens = min(params.max_tokens or room, room)
    fitted.min_tokens = min(params.min_tokens, room)
    fitted.temperature = params.temperature if params.temperature >= _GREEDY_BELOW else 0.0
    fitted.top_k = params.top_k if 0 < params.top_k < vocabulary_size else 0
    fitted.seed = None if params.seed == -1 else params.seed
    fitted.logprobs = (params.logprobs or 0) if params.logprob_token_ids else params.logprobs
    fitted.structured_outputs = None  # the engine gets a grammar instead
    return fitted
