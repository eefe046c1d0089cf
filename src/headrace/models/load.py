"""From a path to a model whose matrices are still on disk."""

import re
from dataclasses import replace
from pathlib import Path

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.dummy import DummyCheckpoint
from headrace.checkpoints.files import unsupported_architecture
from headrace.checkpoints.gguf.checkpoint import GgufCheckpoint, GgufOutline
from headrace.checkpoints.safetensors.checkpoint import SafetensorsCheckpoint, SafetensorsOutline
from headrace.config import EngineConfig
from headrace.errors import CheckpointError
from headrace.models.blocks import Model
from headrace.models.families import FAMILIES
from headrace.models.family import Family
from headrace.models.poolers.heads import CLASSIFIER, classes
from headrace.models.poolers.purpose import build_for_purpose
from headrace.models.poolers.wishes import NO_WISHES, PoolingWishes

DIALECTS = {name: family.gguf for family in FAMILIES if family.gguf for name in family.gguf.architectures}
_BY_MODEL_TYPE = {name: family for family in FAMILIES for name in family.model_types}
_CLASSES = tuple(name.lower() for family in FAMILIES for name in family.classes)
_STEMS = {re.sub(r"(For[A-Z]\w+|(LMHead)?Model)$", "", name) for family in FAMILIES for name in family.classes}
_POOLING_CLASSES = {stem + task for stem in _STEMS for task in ("Model", CLASSIFIER)}


def load_configured(path: Path, config: EngineConfig) -> Model:
    return load_model(path, config.load_format, config.max_model_len, PoolingWishes.of(config))


def load_model(
    path: Path, load_format: str = "auto", wanted_context: int | None = None, wishes: PoolingWishes = NO_WISHES
) -> Model:
    """Checks that every tensor is there and whole, and reads the vectors. The format "dummy" has random weights."""
    checkpoint: Checkpoint
    if load_format == "dummy":
        checkpoint = DummyCheckpoint.open(path)
    elif path.is_dir():
        checkpoint = SafetensorsCheckpoint(path)
    else:
        checkpoint = GgufCheckpoint(path, DIALECTS)
    checkpoint.wanted_context = wanted_context
    return build_model(checkpoint, wishes)


def outline_model(path: Path, wanted_context: int | None = None, wishes: PoolingWishes = NO_WISHES) -> Model:
    """A model with shapes but no weights, from a folder's settings or a GGUF file's header alone."""
    checkpoint = SafetensorsOutline(path) if path.is_dir() else GgufOutline(path, DIALECTS)
    checkpoint.wanted_context = wanted_context
    return build_model(checkpoint, wishes)


def build_model(checkpoint: Checkpoint, wishes: PoolingWishes = NO_WISHES) -> Model:
    if "outer_model_type" in checkpoint.config:  # an unknown wrapper may change what its text model does
        _family(checkpoint, "outer_model_type")
    family = _family(checkpoint, "model_type")
    _check_class(checkpoint)
    model = build_for_purpose(family.build, checkpoint, wishes)
    checkpoint.refuse_what_is_unread()
    if isinstance(checkpoint, GgufOutline):
        return replace(model, gguf_architecture=checkpoint.metadata.architecture)
    return model


def _family(checkpoint: Checkpoint, key: str) -> Family:
    name = str(checkpoint.config.get(key))
    if name not in _BY_MODEL_TYPE:
        raise unsupported_architecture(checkpoint.config_path, name, _BY_MODEL_TYPE)
    return _BY_MODEL_TYPE[name]


def _check_class(checkpoint: Checkpoint) -> None:
    """A model with another head, or with code of its own, can have a `model_type` that we know."""
    names = classes(checkpoint)
    if names and not any(name.lower().endswith(_CLASSES) or name in _POOLING_CLASSES for name in names):
        raise CheckpointError(
            f"{checkpoint.config_path}: architecture {names[0]!r} is not supported "
            "(only such as LlamaForCausalLM, BertModel and BertForSequenceClassification)"
        )
