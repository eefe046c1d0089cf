"""From a path to a model whose matrices are still on disk."""

from collections.abc import Callable
from pathlib import Path

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.dummy import DummyCheckpoint
from headrace.checkpoints.files import validate
from headrace.checkpoints.gguf.checkpoint import GgufCheckpoint, GgufOutline
from headrace.checkpoints.safetensors.checkpoint import SafetensorsCheckpoint, SafetensorsOutline
from headrace.errors import CheckpointError
from headrace.models.blocks import Model
from headrace.models.granite import build_granite
from headrace.models.llama import FAMILIES, build_llama

_ARCHITECTURES: dict[str, Callable[[Checkpoint], Model]] = {  # by `model_type`
    **dict.fromkeys(FAMILIES, build_llama),
    "granite": build_granite,
    "granitemoehybrid": build_granite,
}
_LANGUAGE_MODEL_CLASSES = tuple(f"{name}forcausallm" for name in _ARCHITECTURES)


def load_model(path: Path, load_format: str = "auto") -> Model:
    """Checks that every tensor is there and whole, and reads the vectors. The format "dummy" has random weights."""
    if load_format == "dummy":
        return build_model(DummyCheckpoint.open(path))
    return build_model(SafetensorsCheckpoint(path) if path.is_dir() else GgufCheckpoint(path))


def outline_model(path: Path) -> Model:
    """A model with shapes but no weights, from a folder's settings or a GGUF file's header alone."""
    return build_model(SafetensorsOutline(path) if path.is_dir() else GgufOutline(path))


def build_model(checkpoint: Checkpoint) -> Model:
    name = str(checkpoint.config.get("model_type"))
    if name not in _ARCHITECTURES:
        supported = ", ".join(_ARCHITECTURES)
        raise CheckpointError(f"{checkpoint.config_path}: architecture {name!r} is not supported (only {supported})")
    _check_class(checkpoint)
    model = _ARCHITECTURES[name](checkpoint)
    if isinstance(checkpoint, GgufOutline):
        checkpoint.refuse_what_is_unused()
    return model


def _check_class(checkpoint: Checkpoint) -> None:
    """A classifier, an embedding model or a model with code of its own can have a language model's `model_type`."""
    classes = validate(checkpoint.config.get("architectures") or [], list[str], checkpoint.config_path)
    if classes and not any(name.lower().endswith(_LANGUAGE_MODEL_CLASSES) for name in classes):
        raise CheckpointError(
            f"{checkpoint.config_path}: architecture {classes[0]!r} is not supported "
            "(only language models such as LlamaForCausalLM)"
        )
