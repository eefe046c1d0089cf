"""The frequencies of rotary position embeddings, for each kind of scaling."""

import math
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.files import refuse_settings, validate
from headrace.errors import CheckpointError
from headrace.models.blocks import Rope
from headrace.models.number_types import Count, Positive

_Frequencies = NDArray[np.floating[Any]]

_TOP_LEVEL_KEYS = ("rope_theta", "partial_rotary_factor")
# Keys that ask for what we do not compute, each with the values at which it asks for nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "alpha": (1,),
    "apply_yarn_scaling": (True,),
    "extrapolation_factor": (1,),
    "full_attention": (),  # settings for each type of layer
    "llama_4_scaling_beta": (0,),
    "sliding_attention": (),
}


class _Settings(Struct):
    original_max_position_embeddings: Count
    rope_type: str
    rope_theta: Annotated[float, Meta(gt=1, lt=1e30)] = 10000.0
    partial_rotary_factor: float = 1.0
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0  # llama3
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0  # yarn
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Positive | None = None
    attn_factor: Positive = 1.0  # multiplies the gain, in vLLM and llama.cpp
    mscale: float = 0.0
    mscale_all_dim: float = 0.0


def read_rope(checkpoint: Checkpoint, head_size: int, positions: int) -> tuple[Rope, int]:
    """The model's RoPE, and the context length that it gives a model with `positions` in its settings."""
    settings = _read_settings(checkpoint, head_size, positions)
    plain = settings.rope_theta ** -(np.arange(0, head_size, 2) / head_size)
    if checkpoint.has_vector("rope_freqs.weight"):  # how GGUF stores llama3 scaling
        plain /= checkpoint.vector("rope_freqs.weight", head_size // 2)

    gain = 1.0
    slowed: _Frequencies | float  # for each frequency, how much of the division by `factor` applies: 0 to 1
    match settings.rope_type:
        case "default" | "dynamic":  # dynamic scaling starts only beyond `positions`
            slowed = 0.0
        case "linear":
            slowed = 1.0
        case "llama3":
            slowed = _llama3_ramp(settings, plain)
        case "yarn":
            slowed = _yarn_ramp(settings, head_size)
            gain = _yarn_gain(settings)
        case other:
            raise CheckpointError(f"{checkpoint.config_path}: RoPE scaling of type {other!r} is not supported")
    if settings.rope_type in ("linear", "yarn"):
        positions = max(positions, int(settings.original_max_position_embeddings * settings.factor))
    frequencies = plain * (1 - slowed + slowed / settings.factor)
    return Rope(frequencies.astype(np.float32), gain * settings.attn_factor), positions


def _read_settings(checkpoint: Checkpoint, head_size: int, positions: int) -> _Settings:
    """Older files have `rope_scaling` and keys at the top level; newer ones put it all in `rope_parameters`."""
    config = checkpoint.config
    source = checkpoint.config_path
    parameters = validate(config.get("rope_parameters") or {}, dict[str, Any], source)
    scaling = validate(config.get("rope_scaling") or {}, dict[str, Any], source)
    if scaling:  # added by hand, it replaces the scaling in `rope_parameters` but not the base
        parameters = {key: parameters.get(key) for key in _TOP_LEVEL_KEYS}
    top_level = {key: config.get(key) for key in _TOP_LEVEL_KEYS}
    original_length = {"original_max_position_embeddings": config.get("original_max_position_embeddings")}
    given: dict[str, Any] = {}
    for part in (top_level, parameters, scaling):
        given |= _without_nulls(part)
    if given.get("rope_type", given.get("type", "default")) in ("llama3", "yarn"):
        given |= _without_nulls(original_length)  # in transformers the top level wins for this key
    refuse_settings(given, _NEUTRAL_VALUES, source)

    defaults = {"rope_type": given.get("type", "default"), "original_max_position_embeddings": positions}
    settings = validate(defaults | given, _Settings, source)
    if settings.partial_rotary_factor != 1 or config.get("rotary_dim", head_size) != head_size:
        raise CheckpointError(f"{source}: RoPE over only a part of each head is not supported")
    if settings.rope_type == "yarn" and "factor" not in given:
        settings.factor = positions / settings.original_max_position_embeddings
    return settings


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def _llama3_ramp(settings: _Settings, plain: _Frequencies) -> _Frequencies:
    turns = settings.original_max_position_embeddings * plain / (2 * math.pi)
    return np.asarray(np.interp(turns, [settings.low_freq_factor, settings.high_freq_factor], [1.0, 0.0]))


def _yarn_ramp(settings: _Settings, head_size: int) -> _Frequencies:
    def pair_that_makes(turns: float) -> float:
        wavelength = settings.original_max_position_embeddings / turns
        return head_size / 2 * math.log(wavelength / (2 * math.pi), settings.rope_theta)

    low = pair_that_makes(settings.beta_fast)
    high = pair_that_makes(settings.beta_slow)
    if settings.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, head_size - 1)
    ramp: _Frequencies = (np.arange(head_size // 2) - low) / (high - low or 0.001)
    return ramp.clip(0.0, 1.0)


def _yarn_gain(settings: _Settings) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(settings.factor, 1))

    if settings.attention_factor is not None:
        return settings.attention_factor
    if settings.mscale and settings.mscale_all_dim:
        return gain(settings.mscale) / gain(settings.mscale_all_dim)
    return gain(1)
