"""From what a user calls a model to a path on this machine."""

import os
import re
from pathlib import Path

from headrace.checkpoints.hub.find import find_or_download
from headrace.checkpoints.hub.request import Check, Request
from headrace.checkpoints.layout import gguf_models, gguf_parts, has_safetensors, refuse_adapter
from headrace.checkpoints.ollama import find_in_ollama
from headrace.errors import CheckpointError

_HUB_NAME = re.compile(r"(hf\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)(?<!\.gguf)(:(?P<tag>[\w.-]+))?")


def _accept(path: Path) -> None:
    return None


def locate(
    model: str,
    revision: str | None = None,
    download_dir: str | None = None,
    check: Check = _accept,
    token: str | None = None,
) -> Path:
    """A folder of safetensors, or a GGUF file. The network is used only if no complete copy is on this machine.

    `check` is called before any weights are downloaded.
    """
    return _locate(model, revision, download_dir, check, token, with_weights=True)


def locate_tokenizer(
    model: str, revision: str | None = None, download_dir: str | None = None, token: str | None = None
) -> Path:
    """As `locate`, but it fetches only the settings, the tokenizer and the templates, or a GGUF file's header."""
    return _locate(model, revision, download_dir, _accept, token, with_weights=False)


def _locate(
    model: str, revision: str | None, download_dir: str | None, check: Check, token: str | None, with_weights: bool
) -> Path:
    path = os.path.expanduser(model)  # noqa: PTH111 (pathlib raises on names that cannot be paths)
    try:
        if os.path.exists(path):  # noqa: PTH110
            return _local(Path(path), with_weights)
        blob = find_in_ollama(model) if revision is None else None
        return blob or find_or_download(_hub_request(model, revision, token, with_weights), download_dir, check)
    except OSError as error:
        raise CheckpointError(f"{error.filename or model} cannot be read: {error.strerror}") from None


def _hub_request(model: str, revision: str | None, token: str | None, with_weights: bool) -> Request:
    name = _HUB_NAME.fullmatch(model)
    if name is None:
        raise CheckpointError(
            f"{model!r} is not a file, a folder, a model that Ollama has pulled, or a hub name such as `owner/model`; "
            "`headrace pull` gets one from Ollama's registry"
        )
    return Request(name["repo"], name["tag"] or "", revision or "main", with_weights, token)


def _local(path: Path, with_weights: bool) -> Path:
    if path.is_file():
        if path.suffix in (".safetensors", ".json"):
            raise CheckpointError(f"{path} is only a part of a model; name its folder")
        return gguf_parts(path)[0]
    names = [file.name for file in path.iterdir() if not file.name.startswith(".")]
    if with_weights:
        refuse_adapter(path, names)
    models = gguf_models(names)
    if not models or has_safetensors(names):
        return path
    if len(models) > 1:
        raise CheckpointError(f"{path} holds several models; name one: {', '.join(map(str, models))}")
    return path / models[0]
