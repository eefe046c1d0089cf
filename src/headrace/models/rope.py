"""The frequencies of rotary position embeddings, for each kind of scaling."""

import math
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.files import validate
from headrace.errors import CheckpointError
from headrace.models.ops import Rope
from headrace.models.settings import Count, Positive

_Frequencies = NDArray[np.floating[Any]]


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
            slowed, gain = _yarn_ramp(settings, head_size), _yarn_gain(settings)
        case other:
            raise CheckpointError(f"{checkpoint.config_path}: RoPE scaling of type {other!r} is not supported")
    if settings.rope_type in ("linear", "yarn"):
        positions = max(positions, int(settings.original_max_position_embeddings * settings.factor))
    frequencies = plain * (1 - slowed + slowed / settings.factor)
    return Rope(frequencies.astype(np.float32), gain), positions


def _read_settings(checkpoint: Checkpoint, head_size: int, positions: int) -> _Settings:
    """Older files have `rope_scaling` and keys at the top level; newer ones put it all in `rope_parameters`."""
    config, source = checkpoint.config, checkpoint.config_path
    inner = validate(config.get("rope_scaling") or config.get("rope_parameters") or {}, dict[str, Any], source)
    outer = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    given = {key: value for part in (outer, inner) for key, value in part.items() if value is not None}
    defaults = {"rope_type": given.get("type", "default"), "original_max_position_embeddings": positions}
    settings = validate(defaults | given, _Settings, source)
    if settings.partial_rotary_factor != 1 or config.get("rotary_dim", head_size) != head_size:
        raise CheckpointError(f"{source}: RoPE over only a part of each head is not supported")
    if settings.rope_type == "yarn" and "factor" not in given:
        settings.factor = positions / settings.original_max_position_embeddings
    return settings


def _llama3_ramp(settings: _Settings, plain: _Frequencies) -> _Frequencies:
    turns = settings.original_max_position_embeddings * plain / (2 * math.pi)
    return np.asarray(np.interp(turns, [settings.low_freq_factor, settings.high_freq_factor], [1.0, 0.0]))


def _yarn_ramp(settings: _Settings, head_size: int) -> _Frequencies:
    def pair_that_makes(turns: float) -> float:
        wavelength = settings.original_max_position_embeddings / turns
        return head_size / 2 * math.log(wavelength / (2 * math.pi), settings.rope_theta)

    low, high = pair_that_makes(settings.beta_fast), pair_that_makes(settings.beta_slow)
    if settings.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_size - 1)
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
