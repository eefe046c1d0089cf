"""The adapter that a model of Ollama's store may have. It is part of the model, so every request gets it."""

from pathlib import Path

from msgspec.structs import replace

from headrace.checkpoints.ollama import read_modelfile
from headrace.config import EngineConfig


def with_own_adapter(config: EngineConfig, path: Path) -> tuple[EngineConfig, str | None]:
    """The settings that have just the room for it, and its file."""
    modelfile = read_modelfile(config.model, path)
    if modelfile is None or modelfile.adapter is None:
        return config, None
    from headrace.checkpoints.adapters.read import read_adapter  # late, as it loads NumPy

    rank = read_adapter(modelfile.adapter).rank
    return replace(config, enable_lora=True, max_loras=1, max_lora_rank=rank), str(modelfile.adapter.absolute())
