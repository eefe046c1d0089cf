"""From what a user calls a model to a path on this machine."""

import os
import re
from pathlib import Path

from headrace.checkpoints.hub import download, find_in_cache
from headrace.checkpoints.layout import gguf_models, gguf_parts
from headrace.checkpoints.ollama import find_in_ollama
from headrace.errors import CheckpointError

_HUB_NAME = re.compile(r"(hf\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)(?<!\.gguf)(:(?P<tag>[\w.-]+))?")


def locate(model: str, revision: str | None = None, download_dir: str | None = None) -> Path:
    """A folder of safetensors, or a GGUF file. The network is used only if no complete copy is on this machine."""
    path = os.path.expanduser(model)  # noqa: PTH111 (pathlib raises on names that cannot be paths)
    try:
        return _local(Path(path)) if os.path.exists(path) else _named(model, revision, download_dir)  # noqa: PTH110
    except OSError as error:
        raise CheckpointError(f"{error.filename or model} cannot be read: {error.strerror}") from None


def _named(model: str, revision: str | None, download_dir: str | None) -> Path:
    if revision is None and (blob := find_in_ollama(model)):
        return blob
    name = _HUB_NAME.fullmatch(model)
    if name is None:
        raise CheckpointError(
            f"{model!r} is not a file, a folder, a model that Ollama has pulled, or a hub name such as `owner/model`"
        )
    where = (name["repo"], name["tag"] or "", revision, download_dir)
    return find_in_cache(*where) or download(*where)


def _local(path: Path) -> Path:
    if path.is_file():
        if path.suffix in (".safetensors", ".json"):
            raise CheckpointError(f"{path} is only a part of a model; name its folder")
        return gguf_parts(path)[0]
    models = gguf_models([file.name for file in path.glob("*.gguf")])
    if not models or any(path.glob("*.safetensors")):
        return path
    if len(models) > 1:
        raise CheckpointError(f"{path} holds several models; name one: {', '.join(map(str, models))}")
    return path / models[0]
