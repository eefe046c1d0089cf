"""Finds a repository's model in the cache, or downloads it there."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from headrace.checkpoints.hub.cache import Record, RepoCache
from headrace.checkpoints.hub.request import Check, Request
from headrace.checkpoints.layout import gguf_parts, weight_files
from headrace.errors import CheckpointError

logger = logging.getLogger(__name__)


def find_or_download(request: Request, download_dir: str | None, check: Check) -> Path:
    """A download that we finished opens with no network call. Any other copy is completed, if the hub answers."""
    cache = RepoCache(request.repo, request.revision, download_dir)
    record = cache.read_record(request.purpose) or cache.read_record(replace(request, with_weights=True).purpose)
    if record and cache.is_current(record):
        return cache.folder / record.entry

    # Imported late: they load the hub's library, which reads this setting as it loads.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from headrace.checkpoints.hub.download import download
    from headrace.checkpoints.hub.remote import HubError

    copy = _likely_copy(request, cache, record)
    try:
        return download(request, cache, check, has_copy=copy is not None)
    except (HubError, OSError) as error:
        if copy is None:
            raise CheckpointError(
                f"{request.repo} {_absence(cache, record)} and cannot be downloaded: {error}"
            ) from None
        logger.info("Using %s as it is in the cache, which could not be compared with the hub: %s", request.repo, error)
        return copy


def _likely_copy(request: Request, cache: RepoCache, record: Record | None) -> Path | None:
    """What to open if the hub does not answer: the latest snapshot that is not known to lack a file."""
    commit = cache.commit()
    latest = open_snapshot(request, cache, commit)
    if record is None:
        return latest
    # Weights may be cut into other shards in another commit.
    needed = [name for name in record.files if not name.endswith((".safetensors", ".index.json"))]
    if latest and all((cache.folder / name.replace(record.commit, commit)).is_file() for name in needed):
        return latest
    return cache.folder / record.entry if cache.has_all_of(record) else None


def open_snapshot(request: Request, cache: RepoCache, commit: str) -> Path | None:
    """A snapshot's model, if it has the files without which it cannot open at all."""
    snapshot = cache.snapshot(commit)
    try:
        names = cache.names(commit)
        model = request.gguf_model(names)
        if model:
            needed = gguf_parts(snapshot / model)
        elif request.missing_file(names):
            return None
        else:
            needed = weight_files(snapshot) if request.with_weights else []
    except CheckpointError:
        return None
    return snapshot / (model or "") if all(path.is_file() for path in needed) else None


def _absence(cache: RepoCache, record: Record | None) -> str:
    missing = [Path(name).name for name in record.files if not (cache.folder / name).is_file()] if record else []
    return f"lacks {missing[0]} in the cache" if missing else "is not on this machine"
