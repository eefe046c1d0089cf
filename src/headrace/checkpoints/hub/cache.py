"""One repository's folder in the Hugging Face cache.

Importing huggingface_hub takes time and memory, so the cache is read and written by its documented layout.
"""

import os
from pathlib import Path
from typing import Literal
from urllib.parse import quote
from uuid import uuid4

import msgspec


class Record(msgspec.Struct, kw_only=True):
    """Marks a finished download, since other programs leave snapshots that only look whole."""

    version: Literal[1] = 1
    commit: str
    entry: str  # the model's folder or GGUF file
    files: list[str]  # like `entry`, relative to the repository's folder


class RepoCache:
    def __init__(self, repo: str, revision: str, download_dir: str | None) -> None:
        self.folder = _cache_root(download_dir) / f"models--{repo.replace('/', '--')}"
        self.own_folder = self.folder / ".headrace"
        self._revision = revision
        self._reference = self.folder / "refs" / revision

    def commit(self) -> str:
        """What the revision was when last seen. One with no reference is a commit itself, or is not here."""
        return self._reference.read_text().strip() if self._reference.is_file() else self._revision

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def names(self, commit: str) -> list[str]:
        """The files that a snapshot has."""
        snapshot = self.snapshot(commit)
        return [str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()]

    def blob(self, etag: str) -> Path:
        return self.folder / "blobs" / etag

    def lock(self, etag: str) -> Path:
        return self.folder.parent / ".locks" / self.folder.name / f"{etag}.lock"

    def link(self, path: Path, etag: str) -> None:
        """Makes a blob a snapshot's file."""
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = _draft_of(path)
        try:
            draft.symlink_to(os.path.relpath(self.blob(etag), path.parent))
        except OSError:  # a file system without links
            self.blob(etag).replace(draft)
        draft.replace(path)

    def read_record(self, purpose: str) -> Record | None:
        try:
            return msgspec.json.decode(self._record_path(purpose).read_bytes(), type=Record)
        except (OSError, ValueError, msgspec.DecodeError):
            return None

    def write_record(self, purpose: str, commit: str, entry: Path, files: list[Path]) -> None:
        names = [str(path.relative_to(self.folder)) for path in files]
        record = Record(commit=commit, entry=str(entry.relative_to(self.folder)), files=names)
        write_whole(self._record_path(purpose), msgspec.json.encode(record))

    def has_all_of(self, record: Record) -> bool:
        return all((self.folder / name).is_file() for name in record.files)

    def is_current(self, record: Record) -> bool:
        return record.commit == self.commit() and self.has_all_of(record)

    def point_to(self, commit: str) -> None:
        if commit != self.commit():
            write_whole(self._reference, commit.encode())

    def _record_path(self, purpose: str) -> Path:
        return self.own_folder / quote(f"{self._revision}@{purpose}.json", safe="@")


def cached_repos(download_dir: str | None) -> list[str]:
    folders = sorted(_cache_root(download_dir).glob("models--*"))
    return [folder.name.removeprefix("models--").replace("--", "/", 1) for folder in folders]


def _cache_root(chosen: str | None) -> Path:
    setting = os.environ.get
    home = setting("HF_HOME") or f"{setting('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    root = chosen or setting("HF_HUB_CACHE") or setting("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(root)).expanduser().absolute()


def write_whole(path: Path, content: bytes) -> None:
    """Another process sees all of it or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_of(path)
    draft.write_bytes(content)
    draft.replace(path)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{uuid4().hex}")
