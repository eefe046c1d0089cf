"""The models that this machine holds: in a folder of the user's, in Ollama's store and in the Hugging Face cache."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from headrace.checkpoints.hub.cache import RepoCache, cached_repos
from headrace.checkpoints.hub.find import open_snapshot
from headrace.checkpoints.hub.request import Request
from headrace.checkpoints.layout import choose_gguf, gguf_models, gguf_parts, has_safetensors
from headrace.checkpoints.ollama import OllamaName, manifests, model_blob
from headrace.errors import CheckpointError

Store = Literal["folder", "Ollama", "Hugging Face"]

_DEEPEST_FOLDER = 2  # as in owner/model
_GGUF_TYPE = re.compile(r"((UD-)?[IT]?Q\d\w*|B?F(16|32)|MXFP4\w*)(?=(-\d{5}-of-\d{5})?\.gguf$)", re.IGNORECASE)


class StoredModel(NamedTuple):
    name: str
    aliases: tuple[str, ...]
    store: Store
    source: str  # with `revision`, what leads `locate` to it
    revision: str | None
    path: Path
    size: int
    modified: float


def in_folder(folder: Path, prefix: str = "") -> Iterator[StoredModel]:
    """Each is named for its own folder, or for its GGUF file if it lies in `folder` itself."""
    names = _names_in(folder)
    files = gguf_models(names)
    if "config.json" in names and (not files or has_safetensors(names)):
        yield from _stored(prefix or folder.name, (), "folder", str(folder), None, folder)
        return
    for file in files:
        name, aliases = _gguf_names(prefix, file, files) if prefix else (_stem(file), ())
        yield from _stored(name, aliases, "folder", str(folder / file), None, folder / file)
    if len(Path(prefix).parts) < _DEEPEST_FOLDER:
        for name in names:
            yield from in_folder(folder / name, str(Path(prefix, name)))


def in_ollama() -> Iterator[StoredModel]:
    for store, manifest in manifests():
        name = OllamaName(*manifest.parts[-4:])
        aliases = (f"{name.model}:{name.tag}",) if name.namespace == "library" else ()
        with suppress(CheckpointError):  # a cloud model has no weights
            yield from _stored(name.short, aliases, "Ollama", name.full, None, model_blob(store, manifest), manifest)


def in_hub_cache(download_dir: str | None) -> Iterator[StoredModel]:
    """Those whose weights are all here."""
    for repo in cached_repos(download_dir):
        with suppress(OSError, UnicodeError):
            yield from _in_repo(repo, RepoCache(repo, "main", download_dir))


def _in_repo(repo: str, cache: RepoCache) -> Iterator[StoredModel]:
    commit = cache.commit()
    names = cache.names(commit)
    has_folder = has_safetensors(names)
    wanted: list[tuple[str, tuple[str, ...]]] = [(repo, ())] if has_folder else []
    files = gguf_models(names)
    for file in files:
        name, aliases = _gguf_names(repo, file, files)
        wanted.append((name, () if has_folder else aliases))
    for name, aliases in wanted:
        request = Request(repo, name.partition(":")[2], "main", with_weights=True)
        if path := open_snapshot(request, cache, commit):
            source = name if "/" in repo else str(path)  # the hub's oldest names have no owner
            # Another program's copy is completed as it loads. Naming its commit keeps that from fetching newer weights.
            record = cache.read_record(request.purpose)
            revision = "main" if record and cache.is_current(record) else commit
            yield from _stored(name, aliases, "Hugging Face", source, revision, path)


def _gguf_names(stem: str, file: Path, files: list[Path]) -> tuple[str, tuple[str, ...]]:
    """As in `owner/model:Q4_K_M`. The default file also answers to the name without a type."""
    kind = _GGUF_TYPE.search(file.name)
    tag = kind[0] if kind and choose_gguf(files, kind[0]) == file else _stem(file)
    aliases: tuple[str, ...] = (f"{stem}:{file.name}",)
    if choose_gguf(files, "") == file:
        aliases += (stem,)
    return f"{stem}:{tag}", aliases


def _stem(file: Path) -> str:
    return re.sub(r"-\d{5}-of-\d{5}$", "", file.stem)


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))  # noqa: PTH208
    except OSError:  # a file, or a folder that is not ours to read
        return []


def _stored(
    name: str,
    aliases: tuple[str, ...],
    store: Store,
    source: str,
    revision: str | None,
    path: Path,
    manifest: Path | None = None,
) -> Iterator[StoredModel]:
    """Nothing if one of its files is missing, or its name could not be sent as text."""
    with suppress(OSError, UnicodeError):
        name.encode()
        files = [path / "config.json", *path.glob("*.safetensors")] if path.is_dir() else gguf_parts(path)
        stats = [file.stat() for file in files]
        modified = manifest.stat().st_mtime if manifest else max(stat.st_mtime for stat in stats)
        yield StoredModel(name, aliases, store, source, revision, path, sum(stat.st_size for stat in stats), modified)
