"""From a path to a model whose matrices are still on disk."""

from collections.abc import Callable
from pathlib import Path

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.gguf.checkpoint import GgufCheckpoint
from headrace.checkpoints.safetensors.checkpoint import SafetensorsCheckpoint
from headrace.errors import CheckpointError
from headrace.models.llama import FAMILIES, build_llama
from headrace.models.ops import Model

_ARCHITECTURES: dict[str, Callable[[Checkpoint], Model]] = dict.fromkeys(FAMILIES, build_llama)  # by `model_type`


def load_model(path: Path) -> Model:
    """Checks that every tensor is there and whole, reading only headers and vectors."""
    checkpoint: Checkpoint = SafetensorsCheckpoint(path) if path.is_dir() else GgufCheckpoint(path)
    name = str(checkpoint.config.get("model_type"))
    if name not in _ARCHITECTURES:
        supported = ", ".join(_ARCHITECTURES)
        raise CheckpointError(f"{checkpoint.config_path}: architecture {name!r} is not supported (only {supported})")
    return _ARCHITECTURES[name](checkpoint)
