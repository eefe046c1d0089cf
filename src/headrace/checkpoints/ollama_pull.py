"""Downloads a model from Ollama's registry into Ollama's store, where either program then finds it."""

import fcntl
import http.client
import os
import shutil
import time
import urllib.error
import urllib.request
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec

from headrace.checkpoints.digests import has_digest
from headrace.checkpoints.hub.cache import write_whole
from headrace.checkpoints.hub.request import Report
from headrace.checkpoints.ollama import OllamaName, manifest_path, writable_store
from headrace.errors import CheckpointError

RETRY_PAUSES = (0.5, 1.0, 2.0, 4.0)  # seconds
_TIMEOUT_SECONDS = 30
_BLOCK_BYTES = 1 << 18
_MAX_MANIFEST_BYTES = 1 << 20
_MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"
_WEIGHTS_TYPE = "application/vnd.ollama.image.model"


class _Layer(msgspec.Struct, rename="camel"):
    digest: Annotated[str, msgspec.Meta(pattern=r"\Asha256:[0-9a-f]{64}\Z")]  # another form could leave the store
    size: Annotated[int, msgspec.Meta(ge=0)]
    media_type: str = ""


class _Manifest(msgspec.Struct):
    config: _Layer
    layers: list[_Layer] | None = None


def pull_from_registry(name: OllamaName, insecure: bool, report: Report) -> None:
    """The manifest is written last, so a model is never listed in part. Layers that it replaces stay."""
    url = f"{'http' if insecure else 'https'}://{name.host}/v2/{name.namespace}/{name.model}"
    try:
        text = _fetch_manifest(f"{url}/manifests/{name.tag}", name)
        blobs = writable_store() / "blobs"
        blobs.mkdir(parents=True, exist_ok=True)
        for layer in _layers(text, name):
            _Blob(f"{url}/blobs/{layer.digest}", layer, blobs, report).fetch()
        write_whole(manifest_path(name), text)
    except (OSError, http.client.HTTPException) as error:
        raise CheckpointError(f"{name.short} cannot be pulled from {name.host}: {error}") from None


def _fetch_manifest(url: str, name: OllamaName) -> bytes:
    try:
        with _get(url, {"Accept": _MANIFEST_TYPE}) as response:
            return bytes(response.read(_MAX_MANIFEST_BYTES))
    except urllib.error.HTTPError as error:
        error.close()
        if error.code == HTTPStatus.NOT_FOUND:
            raise CheckpointError(f"{name.host} has no model {name.short}") from None
        if error.code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise CheckpointError(f"{name.short} is private, or does not exist: `ollama pull` can sign in") from None
        raise


def _layers(manifest_text: bytes, name: OllamaName) -> list[_Layer]:
    try:
        manifest = msgspec.json.decode(manifest_text, type=_Manifest)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise CheckpointError(f"{name.host} sent no valid manifest for {name.short}: {error}") from None
    layers = manifest.layers or []
    if not any(layer.media_type == _WEIGHTS_TYPE for layer in layers):
        raise CheckpointError(f"{name.short} has no GGUF weights: it may run only in Ollama's cloud")
    return [*layers, manifest.config]


class _Blob:
    def __init__(self, url: str, layer: _Layer, folder: Path, report: Report) -> None:
        self._url = url
        self._size = layer.size
        self._digest = layer.digest.removeprefix("sha256:")
        self._path = folder / f"sha256-{self._digest}"
        self._partial = folder / f"sha256-{self._digest}-incomplete"  # Ollama's own partial files have holes
        self._report = report

    def fetch(self) -> None:
        if not self._is_stored():
            with self._partial.open("ab") as output:
                fcntl.flock(output, fcntl.LOCK_EX)
                if not self._is_stored():  # or another pull has just finished it
                    self._complete(output)
        self._report(self._digest, self._size, self._size)

    def _is_stored(self) -> bool:
        return self._path.is_file() and self._path.stat().st_size == self._size

    def _complete(self, output: BinaryIO) -> None:
        self._check_room()
        pauses = list(RETRY_PAUSES)
        while (before := self._partial.stat().st_size) < self._size:
            try:
                self._receive(output, before)
            except (OSError, http.client.HTTPException) as error:
                if self._partial.stat().st_size > before:  # an attempt that gained something costs no try
                    continue
                if not pauses or not _may_pass(error):
                    raise
                time.sleep(pauses.pop(0))
        if not has_digest(self._partial, self._digest):
            output.truncate(0)
            raise CheckpointError(f"layer {self._digest[:12]} does not match its digest, and was dropped: pull again")
        os.fsync(output.fileno())
        self._partial.replace(self._path)

    def _receive(self, output: BinaryIO, position: int) -> None:
        with _get(self._url, {"Range": f"bytes={position}-"} if position else {}) as response:
            if response.status != HTTPStatus.PARTIAL_CONTENT:
                position = output.truncate(0)
            while position < self._size:
                self._report(self._digest, position, self._size)
                block = response.read1(min(_BLOCK_BYTES, self._size - position))
                if not block:
                    raise ConnectionError(f"layer {self._digest[:12]} ended after {position:,} of {self._size:,} bytes")
                position += output.write(block)
                output.flush()

    def _check_room(self) -> None:
        needed = self._size - self._partial.stat().st_size
        disk = shutil.disk_usage(self._partial.parent)
        if disk.total and disk.free < needed:  # some network file systems report no size
            raise OSError(
                f"it needs {needed / 1e6:,.0f} MB more in {self._partial.parent}, which has "
                f"{disk.free / 1e6:,.0f} MB free; make room, or set OLLAMA_MODELS"
            )


def _get(url: str, headers: dict[str, str]) -> Any:
    request = urllib.request.Request(url, headers={"User-Agent": "headrace"} | headers)
    return urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)


def _may_pass(error: Exception) -> bool:
    """Whether another attempt may succeed: the network failed, or the server is busy."""
    if isinstance(error, urllib.error.HTTPError):
        return error.code == HTTPStatus.TOO_MANY_REQUESTS or error.code >= HTTPStatus.INTERNAL_SERVER_ERROR
    return isinstance(error, urllib.error.URLError | ConnectionError | TimeoutError | http.client.HTTPException)
