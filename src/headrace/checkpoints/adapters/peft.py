"""A folder as PEFT writes it."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from headrace.checkpoints.adapters.stored import Factors, StoredAdapter, matrix_shape, paired
from headrace.checkpoints.files import read_json, refuse_settings, validate
from headrace.checkpoints.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from headrace.checkpoints.safetensors.header import read_header
from headrace.checkpoints.tensor import FloatMatrix, StoredTensor
from headrace.errors import CheckpointError

_TENSOR = re.compile(r"(base_model\.model\.)?(?P<layer>.+)\.lora_(?P<half>[AB])(\.default)?\.weight")
_OFF: tuple[object, ...] = (False, [], {})
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the others rewrite the base's weights
    "alora_invocation_tokens": _OFF,
    "layer_replication": _OFF,
    "lora_bias": _OFF,
    "modules_to_save": _OFF,
    "target_parameters": _OFF,
    "trainable_token_indices": _OFF,
}
# PEFT switches on each of its many variants of LoRA with a key of this form.
_VARIANT = re.compile(r"use_(?!rslora$)\w+|(?!(eva|megatron|runtime)_config$)\w+_config")


class _Settings(msgspec.Struct):
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] = {}
    alpha_pattern: dict[str, float] = {}


class _ByPattern:
    """A setting that the first regular expression to match the end of a layer's name overrides."""

    def __init__(self, usual: float, overrides: Mapping[str, float], source: Path) -> None:
        self._usual = usual
        try:
            self._overrides = [(re.compile(rf"(.*\.)?({key})$"), value) for key, value in overrides.items()]
        except re.error as error:
            raise CheckpointError(f"{source} has a pattern that is no regular expression: {error}") from None

    def of(self, layer: str) -> float:
        return next((value for pattern, value in self._overrides if pattern.match(layer)), self._usual)


def read_peft(folder: Path) -> StoredAdapter:
    source = folder / ADAPTER_CONFIG
    settings = _settings(read_json(source), source)
    ranks = _ByPattern(settings.r, settings.rank_pattern, source)
    alphas = _ByPattern(settings.lora_alpha, settings.alpha_pattern, source)

    halves: dict[str, dict[str, StoredTensor]] = {"A": {}, "B": {}}
    for name, tensor in read_header(folder / ADAPTER_WEIGHTS).items():
        parts = _TENSOR.fullmatch(name)
        if not parts:
            raise tensor.error("is not supported: an adapter may hold only the `lora_A` and `lora_B` of linear layers")
        if halves[parts["half"]].setdefault(parts["layer"], tensor) is not tensor:
            raise tensor.error("adapts a layer that another tensor adapts too")

    layers = {}
    for layer, down, up in paired(halves["A"], halves["B"]):
        rank = ranks.of(layer)
        if down.shape[0] != rank:
            raise down.error(f"has rank {down.shape[0]}, but {ADAPTER_CONFIG} says {rank}")
        gain = alphas.of(layer) / (math.sqrt(rank) if settings.use_rslora else rank)
        layers[layer] = Factors(down, FloatMatrix(down, matrix_shape(down)), FloatMatrix(up, matrix_shape(up)), gain)
    return StoredAdapter(folder, layers)


def _settings(config: dict[str, Any], source: Path) -> _Settings:
    variants = {key: _OFF for key in config if _VARIANT.fullmatch(key)}
    refuse_settings(config, _NEUTRAL_VALUES | variants, source)
    return validate({key: value for key, value in config.items() if value is not None}, _Settings, source)
