"""The frequencies of rotary position embeddings, for each kind of scaling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.files import refuse_settings, validate
from headrace.errors import CheckpointError
from headrace.models.blocks import QueryGrowth, Rope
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
    "partial_rotary_factor": (1,),
    "sliding_attention": (),
}
_STANDS_STILL = 1e-20  # GGUF stops a pair of channels by dividing its frequency by 1e30


@dataclass(frozen=True)
class Positions:
    rope: Rope
    context_length: int
    query_growth: QueryGrowth | None


class _Settings(Struct):
    original_max_position_embeddings: Count
    rope_type: str
    rope_theta: Annotated[float, Meta(gt=1, lt=1e30)] = 10000.0
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    rotary_dim: Count | None = None  # how GGUF says the same
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0  # llama3
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0  # yarn
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Positive | None = None
    attn_factor: Positive = 1.0  # multiplies the gain, in vLLM and llama.cpp
    mscale: Annotated[float, Meta(ge=0, lt=1e30)] = 0.0
    mscale_all_dim: Annotated[float, Meta(ge=0, lt=1e30)] = 0.0
    short_factor: list[Positive] | None = None  # longrope
    long_factor: list[Positive] | None = None
    llama_4_scaling_beta: Annotated[float, Meta(ge=0, lt=1e30)] = 0.0


def read_positions(
    checkpoint: Checkpoint,
    head_size: int,
    length: int,
    defaults: Mapping[str, object],
    config: dict[str, Any] | None = None,
) -> Positions:
    """The RoPE of a model with `length` positions in its settings, and the context length that it gives.

    `defaults` are the family's. They also allow `partial_rotary_factor` and `llama_4_scaling_beta`, by naming them.
    `config` stands in for the checkpoint's, where each type of layer has its own RoPE.
    """
    settings = _read_settings(checkpoint.config if config is None else config, checkpoint, length, defaults)
    turned = _turned_channels(settings, head_size, "partial_rotary_factor" in defaults, checkpoint)
    plain: _Frequencies = settings.rope_theta ** -(np.arange(0, turned, 2) / turned)
    if config is None and checkpoint.has("rope_freqs.weight"):  # how GGUF stores llama3 scaling
        plain = divided(plain, checkpoint, "rope_freqs.weight")

    gain = 1.0
    original = settings.original_max_position_embeddings
    slowed: _Frequencies | float = 0.0  # for each frequency, how much of the division by `factor` applies: 0 to 1
    match settings.rope_type:
        case "default" | "dynamic" | "mrope":  # dynamic scaling starts only beyond `length`, and mrope with an image
            pass
        case "linear":
            slowed = 1.0
        case "llama3":
            slowed = _llama3_ramp(settings, plain)
        case "yarn":
            slowed = _yarn_ramp(settings, turned)
            gain = _yarn_gain(settings)
        case "proportional":
            slowed = 1.0
            plain[int(settings.partial_rotary_factor * head_size // 2) :] = 0
        case "longrope":
            is_long = (checkpoint.wanted_context or 0) > original
            plain = _longrope(settings, plain, is_long, checkpoint)
            gain = _longrope_gain(settings)
            length = length if is_long else min(length, original)
        case other:
            raise CheckpointError(f"{checkpoint.config_path}: RoPE scaling of type {other!r} is not supported")
    if settings.rope_type in ("linear", "yarn"):
        length = max(length, int(original * settings.factor))
    frequencies = plain * (1 - slowed + slowed / settings.factor)
    growth = QueryGrowth(settings.llama_4_scaling_beta, original) if settings.llama_4_scaling_beta else None
    return Positions(Rope(frequencies.astype(np.float32), gain * settings.attn_factor), length, growth)


def of_layer_type(checkpoint: Checkpoint, layer_type: str) -> dict[str, Any]:
    """The `config` for layers of one type. The older keys at the top level describe the full layers."""
    by_type = checkpoint.config.get("rope_parameters") or {}
    own = validate(by_type, dict[str, dict[str, Any] | None], checkpoint.config_path).get(layer_type)
    top_level = checkpoint.config if layer_type == "full_attention" else {}
    return top_level | {"rope_parameters": own}


def divided(frequencies: _Frequencies, checkpoint: Checkpoint, name: str) -> NDArray[np.float32]:
    """The frequencies, each divided by its entry in a tensor of a GGUF file."""
    divisors = checkpoint.vector(name, len(frequencies))
    if not (divisors > 0).all():
        raise CheckpointError(f"{checkpoint.config_path}: tensor {name} has a value that is not positive")
    slowed = frequencies / divisors.astype(np.float64)
    return np.where(slowed < _STANDS_STILL, 0, slowed).astype(np.float32)


def _read_settings(
    config: dict[str, Any], checkpoint: Checkpoint, length: int, defaults: Mapping[str, object]
) -> _Settings:
    """Older files have `rope_scaling` and keys at the top level; newer ones put it all in `rope_parameters`."""
    source = checkpoint.config_path
    parameters = validate(config.get("rope_parameters") or {}, dict[str, Any], source)
    scaling = validate(config.get("rope_scaling") or {}, dict[str, Any], source)
    if scaling:  # added by hand, it replaces the scaling in `rope_parameters` but not the base
        parameters = {key: parameters.get(key) for key in _TOP_LEVEL_KEYS}
    top_level = {key: config.get(key) for key in (*_TOP_LEVEL_KEYS, "rotary_dim")}
    given: dict[str, Any] = {}
    for part in (top_level, parameters, scaling):
        given |= _without_nulls(part)
    refuse_settings(given, {key: values for key, values in _NEUTRAL_VALUES.items() if key not in defaults}, source)

    kind = given.get("rope_type", given.get("type", "default"))
    if kind == "su" or (kind == "yarn" and "long_factor" in given):  # its names in the first files that had it
        kind = "longrope"
    given["rope_type"] = kind
    if kind in ("llama3", "yarn", "longrope"):  # in transformers the top level wins for this key
        given |= _without_nulls({"original_max_position_embeddings": config.get("original_max_position_embeddings")})
    settings = validate({"original_max_position_embeddings": length, **defaults, **given}, _Settings, source)
    if kind in ("yarn", "longrope") and "factor" not in given:
        settings.factor = length / settings.original_max_position_embeddings
    return settings


def _turned_channels(settings: _Settings, head_size: int, may_be_partial: bool, checkpoint: Checkpoint) -> int:
    if settings.rope_type == "proportional":
        return head_size
    turned = settings.rotary_dim or int(head_size * settings.partial_rotary_factor)
    if turned != head_size and not may_be_partial:
        raise CheckpointError(f"{checkpoint.config_path}: this family has no RoPE over only a part of each head")
    if turned not in range(2, head_size + 1, 2):
        raise CheckpointError(f"{checkpoint.config_path}: RoPE cannot turn {turned} of a head's {head_size} channels")
    return turned


def _longrope(settings: _Settings, plain: _Frequencies, is_long: bool, checkpoint: Checkpoint) -> _Frequencies:
    """transformers switches factors when a sequence grows long, and computes its cache again. We choose once."""
    kind = "long" if is_long else "short"
    if checkpoint.is_gguf:
        checkpoint.skip("rope_factors_long")
        checkpoint.skip("rope_factors_short")
        return divided(plain, checkpoint, f"rope_factors_{kind}.weight")
    factors = settings.long_factor if is_long else settings.short_factor
    if factors is None or len(factors) != len(plain):
        raise CheckpointError(f"{checkpoint.config_path}: `{kind}_factor` needs {len(plain)} numbers")
    return np.asarray(plain / np.array(factors))


def _longrope_gain(settings: _Settings) -> float:
    if settings.attention_factor is not None:
        return settings.attention_factor
    original = max(settings.original_max_position_embeddings, 2)
    return math.sqrt(1 + math.log(max(settings.factor, 1), original))


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def _llama3_ramp(settings: _Settings, plain: _Frequencies) -> _Frequencies:
    turns = settings.original_max_position_embeddings * plain / (2 * math.pi)
    return np.asarray(np.interp(turns, [settings.low_freq_factor, settings.high_freq_factor], [1.0, 0.0]))


def _yarn_ramp(settings: _Settings, turned: int) -> _Frequencies:
    def pair_that_makes(turns: float) -> float:
        wavelength = settings.original_max_position_embeddings / turns
        return turned / 2 * math.log(wavelength / (2 * math.pi), settings.rope_theta)

    low = pair_that_makes(settings.beta_fast)
    high = pair_that_makes(settings.beta_slow)
    if settings.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, turned - 1)
    ramp: _Frequencies = (np.arange(turned // 2) - low) / (high - low or 0.001)
    return ramp.clip(0.0, 1.0)


def _yarn_gain(settings: _Settings) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(settings.factor, 1))

    if settings.attention_factor is not None:
        return settings.attention_factor
    if settings.mscale and settings.mscale_all_dim:
        return gain(settings.mscale) / gain(settings.mscale_all_dim)
    return gain(1)
