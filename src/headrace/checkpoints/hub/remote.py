"""One revision of a repository, on the hub or a mirror of it.

The library's own downloads need a listing that mirrors may lack, cannot be stopped at once, and do not resume.
Its client, token, endpoint and proxies are used all the same.
"""

import re
import threading
from collections.abc import Callable
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

from headrace.errors import HeadraceError

T = TypeVar("T")

RETRY_PAUSES = (0.5, 1.0, 2.0, 4.0)  # seconds
_HASTY_SECONDS = 5.0
_PLAIN_NAME = re.compile(r"\w[^/]*")  # one that cannot lead out of a folder


class HubError(Exception):
    """The hub did not give what was asked of it."""


class NoRepositoryError(HubError):
    """It has none of that name, or none that it would show us."""


class RemoteFile(NamedTuple):
    name: str
    commit: str
    etag: str
    size: int | None
    url: str  # where its bytes are; it may expire


class Remote:
    def __init__(self, repo: str, revision: str, token: str | None, hasty: bool = False) -> None:
        """A `hasty` one gives up soon on a hub that does not answer."""
        self._repo = repo
        self._revision = revision
        self._token = token
        self._hasty = hasty
        self._stopped = threading.Event()

    def stop(self) -> None:
        """Ends the transfers of all threads, each at its next block."""
        self._stopped.set()

    @cached_property
    def listing(self) -> list[str] | None:
        """The repository's files, if the server will say."""
        try:
            names = hub.list_repo_files(self._repo, revision=self._revision, token=self._token)
        except Exception:  # files can still be asked for by name
            return None
        return [name for name in names if all(map(_PLAIN_NAME.fullmatch, name.split("/")))]

    def find(self, name: str, is_expected: bool = True) -> RemoteFile | None:
        """None if there is no such file. Of one that is not expected, some mirrors say so with 403."""
        absent = (HTTPStatus.NOT_FOUND,) if is_expected else (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN)
        return self._retry(lambda: self._ask(name, absent), () if self._hasty else RETRY_PAUSES)

    def transfer(self, file: RemoteFile, target: Path, advance: Callable[[int], object], limit: int | None) -> None:
        """Extends `target` until it holds the file, or at least its first `limit` bytes."""
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch()
        while not self._retry(lambda: self._extend(file, target, advance, limit), RETRY_PAUSES):
            continue

    def _retry(self, attempt: Callable[[], T], pauses: tuple[float, ...]) -> T:
        remaining = list(pauses)
        while True:
            try:
                return attempt()
            except Exception as error:  # the library lets its HTTP client's errors through, and has changed clients
                if not remaining or not _may_pass(error) or self._stopped.wait(remaining.pop(0)):
                    raise self._explained(error) from error

    def _explained(self, error: Exception) -> HubError:
        if isinstance(error, GatedRepoError):
            page = f"{constants.ENDPOINT}/{self._repo}"
            return HubError(f"it is gated: accept its licence at {page}, and set HF_TOKEN to a token of that account")
        if isinstance(error, RepositoryNotFoundError):
            return NoRepositoryError("the hub has no such repository; for a private one, set HF_TOKEN")
        return HubError(" ".join(str(error).split()) or type(error).__name__)

    def _ask(self, name: str, absent: tuple[int, ...] = ()) -> RemoteFile | None:
        url = hub.hf_hub_url(self._repo, name, revision=self._revision)
        timeout = _HASTY_SECONDS if self._hasty else constants.HF_HUB_ETAG_TIMEOUT
        try:
            found = hub.get_hf_file_metadata(url, token=self._token, timeout=timeout)
        except (RepositoryNotFoundError, RevisionNotFoundError):
            raise
        except HfHubHTTPError as error:
            if error.response.status_code in absent:
                return None
            raise
        commit = found.commit_hash or ""
        etag = found.etag or ""
        if not (_PLAIN_NAME.fullmatch(commit) and _PLAIN_NAME.fullmatch(etag)):
            raise OSError(f"{url} has no commit or no ETag, so the server is not a Hugging Face hub")
        return RemoteFile(name, commit, etag, found.size, found.location)

    def _extend(self, file: RemoteFile, target: Path, advance: Callable[[int], object], limit: int | None) -> bool:
        """Whether the transfer is complete. An attempt that fails is an error only if it gained nothing."""
        before = target.stat().st_size
        try:
            self._receive(file, target, advance, limit)
        except Exception as error:
            if target.stat().st_size <= before or not _may_pass(error):
                raise
            return False
        return True

    def _receive(self, file: RemoteFile, target: Path, advance: Callable[[int], object], limit: int | None) -> None:
        start = target.stat().st_size
        if file.size is None or start > file.size:
            start = 0
        elif start >= min(file.size, limit or file.size):
            return
        current = self._ask(file.name)
        if current is None or current.etag != file.etag:
            raise OSError(f"{file.name} changed on the hub during the download; start again")

        headers = build_hf_headers(token=self._token) | {"Accept-Encoding": "identity"}
        if not _may_see_token(current.url):
            headers.pop("authorization", None)
        # The hub serves its largest files only by ranges.
        if file.size and (start or limit or file.size > constants.MAX_HTTP_DOWNLOAD_SIZE):
            headers["Range"] = f"bytes={start}-{min(file.size, limit or file.size) - 1}"
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", current.url, headers=headers, timeout=timeout) as response:
            hf_raise_for_status(response)
            # Each byte goes to its own place, so a second writer can do no harm where locks do not work.
            with target.open("r+b") as output:
                position = output.seek(start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0)
                advance(position - start)
                for block in response.iter_bytes():
                    if self._stopped.is_set():
                        raise InterruptedError("the download was stopped")
                    position += output.write(block)
                    output.flush()
                    advance(len(block))
                    if limit is not None and position >= limit:
                        return
                if file.size not in (None, position):
                    raise HubError(f"{file.name} has {file.size:,} bytes, but the server sent {position:,}")
                output.truncate()


def _may_pass(error: Exception) -> bool:
    """Whether another attempt may succeed: the network failed, or the server is busy."""
    if isinstance(error, HfHubHTTPError):
        status = error.response.status_code
        return status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or status >= 500
    return not isinstance(error, OSError | ValueError | HeadraceError)  # a full disk, offline mode, a bad name, a stop


def _may_see_token(url: str) -> bool:
    """Large files come from other hosts, by signed addresses."""
    hubs = (constants.ENDPOINT, "https://huggingface.co")
    return any(urlsplit(url)[:2] == urlsplit(address)[:2] for address in hubs)
