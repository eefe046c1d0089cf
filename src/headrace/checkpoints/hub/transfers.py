"""Brings files from the hub into the cache, several at once, so that a signal stops them and no byte is lost."""

import logging
import shutil
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

from huggingface_hub.utils import WeakFileLock, tqdm  # type: ignore[attr-defined]

from headrace.checkpoints.digests import has_digest
from headrace.checkpoints.files import CutOffError
from headrace.checkpoints.gguf.header import read_header
from headrace.checkpoints.hub.cache import RepoCache
from headrace.checkpoints.hub.remote import HubError, Remote, RemoteFile
from headrace.checkpoints.hub.request import Report

logger = logging.getLogger(__name__)

A = TypeVar("A")
T = TypeVar("T")

_THREADS = 8
_FIRST_HEADER_BYTES = 1 << 16


def in_parallel(function: Callable[[A], T], arguments: Sequence[A]) -> list[T]:
    """Unlike an executor's, these threads hold up neither an exception in the caller nor the interpreter's exit."""
    results: dict[int, T] = {}
    outcomes: SimpleQueue[BaseException | None] = SimpleQueue()
    waiting = iter(range(len(arguments)))

    def work() -> None:
        for index in waiting:
            try:
                results[index] = function(arguments[index])
            except BaseException as error:
                outcomes.put(error)
                return
            outcomes.put(None)

    for _ in range(min(_THREADS, len(arguments))):
        threading.Thread(target=work, name="download", daemon=True).start()
    for _ in arguments:
        failure = outcomes.get()
        if failure:
            raise failure
    return [results[index] for index in range(len(arguments))]


class Transfers:
    """All files go into the snapshot of one commit, though a mirror may name another for some of them."""

    def __init__(self, remote: Remote, cache: RepoCache, commit: str, report: Report | None = None) -> None:
        self._remote = remote
        self._cache = cache
        self._report = report
        self.commit = commit
        self.snapshot = cache.snapshot(commit)

    def lacks(self, file: RemoteFile) -> bool:
        return not (self._is_in_snapshot(file) or self._cache.blob(file.etag).is_file())

    def fetch(self, files: list[RemoteFile], announced_as: str | None = None) -> list[Path]:
        lacking = [file for file in files if self.lacks(file)]
        total = sum(file.size or 0 for file in lacking)
        done = sum(_size_of(self._partial(file)) for file in lacking)
        self._check_room(total - done)
        if self._report and announced_as:
            return in_parallel(partial(self._fetch_and_report, self._report), files)
        shown = bool(announced_as and lacking)
        if shown:
            logger.info("Downloading %s: %s MB to go", announced_as, f"{(total - done) / 1e6:,.0f}")
        hidden = None if shown else True  # None hides the bar unless there is a terminal
        with tqdm(total=total, initial=done, unit="B", unit_scale=True, disable=hidden) as bar:
            return in_parallel(lambda file: self._fetch(file, bar.update), files)

    def fetch_gguf_headers(self, parts: list[RemoteFile]) -> list[Path]:
        """The start of each part, up to the end of its header, in files of our own."""
        folder = self._cache.own_folder / parts[0].etag
        return in_parallel(lambda part: self._fetch_header(part, folder / Path(part.name).name), parts)

    def _fetch_and_report(self, report: Report, file: RemoteFile) -> Path:
        size = file.size or 0
        done = _size_of(self._partial(file))

        def advance(count: int) -> None:
            nonlocal done
            done += count
            report(file.etag, done, max(size, done))

        path = self._fetch(file, advance)
        report(file.etag, _size_of(path), _size_of(path))
        return path

    def _fetch(self, file: RemoteFile, advance: Callable[[int], object]) -> Path:
        path = self.snapshot / file.name
        lock = self._cache.lock(file.etag)
        lock.parent.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(lock):
            if self.lacks(file):
                self._remote.transfer(file, self._partial(file), advance, limit=None)
                if not has_digest(self._partial(file), file.etag):
                    self._partial(file).unlink()
                    raise HubError(f"{file.name} does not match its digest, and was dropped: try again")
                self._partial(file).replace(self._cache.blob(file.etag))
            if not self._is_in_snapshot(file):
                self._cache.link(path, file.etag)
        return path

    def _fetch_header(self, file: RemoteFile, path: Path) -> Path:
        limit = _FIRST_HEADER_BYTES
        while True:
            self._remote.transfer(file, path, lambda count: None, limit)
            try:
                read_header(path)
            except CutOffError:
                if _size_of(path) < limit:
                    raise
                limit = 2 * _size_of(path)
            else:
                return path

    def _is_in_snapshot(self, file: RemoteFile) -> bool:
        path = self.snapshot / file.name
        if path.is_symlink():
            return path.is_file() and path.readlink().name == file.etag
        return path.is_file() and file.size in (None, _size_of(path))  # a cache that was copied, or has no links

    def _partial(self, file: RemoteFile) -> Path:
        return self._cache.blob(f"{file.etag}.incomplete")

    def _check_room(self, needed: int) -> None:
        self._cache.folder.mkdir(parents=True, exist_ok=True)
        disk = shutil.disk_usage(self._cache.folder)
        if disk.total and disk.free < needed:  # some network file systems report no size
            raise HubError(
                f"it needs {needed / 1e6:,.0f} MB more in {self._cache.folder.parent}, which has "
                f"{disk.free / 1e6:,.0f} MB free; make room, or pass --download-dir"
            )


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
