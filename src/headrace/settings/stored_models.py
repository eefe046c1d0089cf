"""What a server with no model offers, and `headrace list` shows."""

from functools import lru_cache
from pathlib import Path

from headrace.checkpoints.stored import StoredModel, in_folder, in_hub_cache, in_ollama
from headrace.errors import CheckpointError


def stored_models(folder: Path | None, download_dir: str | None) -> list[StoredModel]:
    """Where two have one name, the folder's comes before Ollama's, and that before the hub's."""
    found = [*in_folder(folder.absolute())] if folder else []
    found += in_ollama()
    found += filter(_can_run, in_hub_cache(download_dir))
    by_name: dict[str, StoredModel] = {}
    for model in found:
        by_name.setdefault(model.name, model)
    return list(by_name.values())


@lru_cache(maxsize=4096)
def _can_run(model: StoredModel) -> bool:
    """The hub's cache also holds models of speech and of images. A GGUF file is trusted, as its header is long."""
    if not model.path.is_dir():
        return True
    from headrace.models.load import outline_model  # late, as it loads NumPy

    try:
        outline_model(model.path)
    except CheckpointError:
        return False
    return True
