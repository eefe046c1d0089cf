"""Finds a model's GGUF file and Modelfile in the store that Ollama keeps on this machine."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from headrace.checkpoints.files import read_json, read_optional_json, read_text, validate
from headrace.errors import CheckpointError

DEFAULT_HOST = "registry.ollama.ai"

_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
_MEDIA_TYPE = "application/vnd.ollama.image."


class OllamaName(NamedTuple):
    host: str
    namespace: str
    model: str
    tag: str

    @property
    def full(self) -> str:
        return f"{self.host}/{self.namespace}/{self.model}:{self.tag}"

    @property
    def short(self) -> str:
        """As `ollama list` shows it."""
        return self.full.removeprefix(f"{DEFAULT_HOST}/").removeprefix("library/")


@dataclass(frozen=True)
class StoredModelfile:
    """What `ollama create` kept of a Modelfile's lines."""

    system: str = ""
    messages: list[dict[str, str]] = field(default_factory=list)  # each has a role and content
    options: dict[str, Any] = field(default_factory=dict)
    template: str = ""  # in Go's language
    adapter: Path | None = None


class _Layer(msgspec.Struct, rename="camel"):
    digest: str
    media_type: str = ""


class _Manifest(msgspec.Struct):
    layers: list[_Layer]
    config: _Layer | None = None


class _Message(msgspec.Struct):
    role: str
    content: str = ""


def find_in_ollama(name: str) -> Path | None:
    """`name` is `[host/][namespace/]model[:tag]`, in any case."""
    found = _find_manifest(name)
    return model_blob(*found) if found else None


def read_modelfile(name: str, path: Path) -> StoredModelfile | None:
    """None unless `name` is a model of the store, and `path` that model's file."""
    found = _find_manifest(name) if path.name.startswith("sha256-") else None
    blobs = _blobs(*found) if found else {}
    if blobs.get("model") != path:
        return None
    return StoredModelfile(
        system=read_text(blobs["system"]) if "system" in blobs else "",
        messages=_read_messages(blobs["messages"]) if "messages" in blobs else [],
        options=read_json(blobs["params"]) if "params" in blobs else {},
        template=_read_template(blobs),
        adapter=blobs.get("adapter"),
    )


def _read_messages(path: Path) -> list[dict[str, str]]:
    try:
        messages = msgspec.json.decode(read_text(path), type=list[_Message])
    except (msgspec.DecodeError, RecursionError) as error:
        raise CheckpointError(f"{path} does not hold a Modelfile's messages: {error}") from None
    return [{"role": message.role.lower(), "content": message.content} for message in messages]


def _read_template(blobs: dict[str, Path]) -> str:
    path = blobs.get("template") or blobs.get("prompt")  # its older name
    if path is None:
        return ""
    if "config" in blobs and read_optional_json(blobs["config"]).get("renderer"):
        return ""  # Ollama then writes the model's own format, and does not use the template either
    return read_text(path)


def _find_manifest(name: str) -> tuple[Path, Path] | None:
    """The store, and the manifest in it."""
    *prefix, last = name.lower().split("/")
    model, _, tag = last.partition(":")
    wanted = (*(prefix or ["library"]), model, tag or "latest")
    for store, manifest in manifests():
        if tuple(part.lower() for part in manifest.parts[-len(wanted) :]) == wanted:
            return store, manifest
    return None


def manifests() -> Iterator[tuple[Path, Path]]:
    """Each with its store. Those of Ollama's own registry come first, as a name without a host means them."""
    for store in _stores():
        with suppress(PermissionError):
            found = sorted(store.glob("manifests/*/*/*/[!.]*"), key=lambda path: (path.parts[-4] != DEFAULT_HOST, path))
            yield from ((store, manifest) for manifest in found)


def manifest_path(name: OllamaName) -> Path:
    """Where a pull puts it. Ollama takes names in any case, and keeps the spelling that it has."""
    wanted = writable_store().joinpath("manifests", *name)
    return next((path for _, path in manifests() if str(path).lower() == str(wanted).lower()), wanted)


def writable_store() -> Path:
    return _stores()[0]


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen).expanduser()]
    return [Path.home() / ".ollama" / "models", _SERVICE_STORE]


def _blobs(store: Path, manifest: Path) -> dict[str, Path]:
    """By the layer's type. A digest of any other form could name a file outside the store."""
    listed = validate(read_json(manifest), _Manifest, manifest)
    if sum(layer.media_type == f"{_MEDIA_TYPE}adapter" for layer in listed.layers) > 1:
        raise CheckpointError(f"{manifest} has several LoRA adapters, which is not supported")
    digests = {layer.media_type.removeprefix(_MEDIA_TYPE): layer.digest for layer in listed.layers}
    if listed.config:
        digests["config"] = listed.config.digest
    return {
        kind: store / "blobs" / digest.replace(":", "-")
        for kind, digest in digests.items()
        if re.fullmatch(r"sha256:[0-9a-f]{64}", digest)
    }


def model_blob(store: Path, manifest: Path) -> Path:
    blobs = _blobs(store, manifest)
    if "adapter" in blobs and not blobs["adapter"].is_file():
        raise CheckpointError(f"{manifest} has a LoRA adapter, but {blobs['adapter']} is missing")
    if "model" not in blobs:
        raise CheckpointError(f"{manifest} names no GGUF file")
    return blobs["model"]
