"""Finds a model's GGUF file in the store that Ollama keeps on this machine. Nothing there is written."""

import os
import re
from pathlib import Path

import msgspec

from headrace.checkpoints.files import read_json, validate
from headrace.errors import CheckpointError

_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
_MEDIA_TYPE = "application/vnd.ollama.image."


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str


class _Manifest(msgspec.Struct):
    layers: list[_Layer]


def find_in_ollama(name: str) -> Path | None:
    """`name` is `[host/][namespace/]model[:tag]`, in any case."""
    *prefix, last = name.lower().split("/")
    model, _, tag = last.partition(":")
    wanted = (*(prefix or ["library"]), model, tag or "latest")
    for store in _stores():
        try:
            manifests = sorted(store.glob("manifests/*/*/*/*"))
        except PermissionError:
            continue
        for manifest in manifests:
            if tuple(part.lower() for part in manifest.parts[-len(wanted) :]) == wanted:
                return _model_blob(store, manifest)
    return None


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen).expanduser()]
    return [Path.home() / ".ollama" / "models", _SERVICE_STORE]


def _model_blob(store: Path, manifest: Path) -> Path:
    layers = validate(read_json(manifest), _Manifest, manifest).layers
    digests = {layer.media_type.removeprefix(_MEDIA_TYPE): layer.digest for layer in layers}
    if "adapter" in digests:
        raise CheckpointError(f"{manifest} has a LoRA adapter, which is not supported")
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", digests.get("model", "")):
        raise CheckpointError(f"{manifest} names no GGUF file")
    return store / "blobs" / digests["model"].replace(":", "-")
