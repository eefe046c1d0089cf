"""Finds a model's GGUF file in the store that Ollama keeps on this machine. Nothing there is written."""

import os
import re
from pathlib import Path
from typing import Any

import msgspec

from headrace.checkpoints.files import read_json, read_text, validate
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
    found = _find_manifest(name)
    return _model_blob(*found) if found else None


def stored_settings(name: str) -> tuple[str, dict[str, Any]]:
    """The system prompt and the options that the model's Modelfile gave it, if the store has such a model."""
    found = _find_manifest(name)
    blobs = _blobs(*found) if found else {}
    system = read_text(blobs["system"]) if "system" in blobs else ""
    return system, read_json(blobs["params"]) if "params" in blobs else {}


def _find_manifest(name: str) -> tuple[Path, Path] | None:
    """The store, and the manifest in it."""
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
                return store, manifest
    return None


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen).expanduser()]
    return [Path.home() / ".ollama" / "models", _SERVICE_STORE]


def _blobs(store: Path, manifest: Path) -> dict[str, Path]:
    """By the layer's type. A digest of any other form could name a file outside the store."""
    return {
        layer.media_type.removeprefix(_MEDIA_TYPE): store / "blobs" / layer.digest.replace(":", "-")
        for layer in validate(read_json(manifest), _Manifest, manifest).layers
        if re.fullmatch(r"sha256:[0-9a-f]{64}", layer.digest)
    }


def _model_blob(store: Path, manifest: Path) -> Path:
    blobs = _blobs(store, manifest)
    if "adapter" in blobs:
        raise CheckpointError(f"{manifest} has a LoRA adapter, which is not supported")
    if "model" not in blobs:
        raise CheckpointError(f"{manifest} names no GGUF file")
    return blobs["model"]
