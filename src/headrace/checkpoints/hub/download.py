"""Downloads what a request needs: first what describes the model, and its weights only if that passes the check."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from headrace.checkpoints.hub.cache import RepoCache
from headrace.checkpoints.hub.remote import HubError, NoRepositoryError, Remote, RemoteFile
from headrace.checkpoints.hub.request import Check, Request
from headrace.checkpoints.hub.transfers import Transfers, in_parallel
from headrace.checkpoints.layout import (
    ADAPTER_FILES,
    PROCESSOR_FILES,
    QUANTIZATION_FILES,
    TEKKEN,
    TOKENIZER,
    WEIGHTS,
    WEIGHTS_INDEX,
    WORD_LIST,
    choose_weights,
    gguf_parts,
    indexed_files,
    refuse_adapter,
)
from headrace.checkpoints.sentence_modules import MODULES, module_files
from headrace.errors import CheckpointError

_TEXT_FILES = (
    "config.json",
    "generation_config.json",
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    *PROCESSOR_FILES,
    *QUANTIZATION_FILES,
)
_MORE_TEMPLATES = "additional_chat_templates/*.jinja"


def download(request: Request, cache: RepoCache, check: Check, has_copy: bool) -> Path:
    """With `has_copy`, the cache seems to hold it all. That commit is then completed, and no newer one fetched."""
    remote = Remote(request.repo, request.revision, request.token, hasty=has_copy)
    remote.find("config.json", is_expected=False)  # fails early if the hub or the repository is out of reach
    if has_copy:
        remote = _at_cached_commit(request, cache) or remote
    try:
        return _Download(request, cache, remote, check).run()
    finally:
        remote.stop()


def _at_cached_commit(request: Request, cache: RepoCache) -> Remote | None:
    """None if the server cannot list and serve that commit, as some mirrors cannot."""
    commit = cache.commit()
    remote = Remote(request.repo, commit, request.token, hasty=True)
    ours = [name for name in cache.names(commit) if name in (remote.listing or ())]
    with suppress(HubError):
        if ours and all(in_parallel(remote.find, ours)):
            return remote
    return None


class _Download:
    def __init__(self, request: Request, cache: RepoCache, remote: Remote, check: Check) -> None:
        self._request = request
        self._cache = cache
        self._remote = remote
        self._check = check
        self._listed = remote.listing or []
        self._is_whole = True

    def run(self) -> Path:
        request = self._request
        if request.tag and self._remote.listing is None:
            raise HubError("the server does not list its files, so none can be chosen by its type")
        model = request.gguf_model(self._listed)
        commit, entry, files = self._fetch_gguf(model) if model else self._fetch_folder()
        self._cache.point_to(commit)
        if self._is_whole:
            self._cache.write_record(request.purpose, commit, entry, files)
        return entry

    def _fetch_gguf(self, model: Path) -> tuple[str, Path, list[Path]]:
        parts = self._require(map(str, gguf_parts(model)))
        transfers = Transfers(self._remote, self._cache, parts[0].commit, self._request.report)
        if not self._request.with_weights:
            files = transfers.fetch_gguf_headers(parts)
            return transfers.commit, files[0], files
        if any(map(transfers.lacks, parts)):
            header = transfers.fetch_gguf_headers(parts)[0]
            with self._naming_the_repo(header.parent):
                self._check(header)
        files = transfers.fetch(parts, announced_as=f"{self._request.repo}/{model}")
        return transfers.commit, files[0], files

    def _fetch_folder(self) -> tuple[str, Path, list[Path]]:
        request = self._request
        templates = [name for name in self._listed if fnmatchcase(name, _MORE_TEMPLATES)]
        others = (WEIGHTS_INDEX, MODULES, *ADAPTER_FILES) if request.with_weights else ()
        found = self._find([*_TEXT_FILES, *templates, *others])
        refuse_adapter(Path(request.repo), found)
        if not found and self._remote.listing is None:
            raise NoRepositoryError("the server has no such repository or revision")
        if TOKENIZER not in found:
            found |= self._find([WORD_LIST, TEKKEN])
        if missing := request.missing_file(found):
            raise CheckpointError(f"{request.repo} has no {missing}")

        transfers = Transfers(self._remote, self._cache, next(iter(found.values())).commit, request.report)
        files = transfers.fetch(list(found.values()))
        if request.with_weights:
            with self._naming_the_repo(transfers.snapshot):
                if MODULES in found:
                    files += transfers.fetch(list(self._find(module_files(transfers.snapshot)).values()))
                weights = self._find_weights(transfers.snapshot, has_index=WEIGHTS_INDEX in found)
                if any(map(transfers.lacks, weights)):
                    self._check(transfers.snapshot)
            files += transfers.fetch(weights, announced_as=request.repo)
        return transfers.commit, transfers.snapshot, files

    def _find_weights(self, snapshot: Path, has_index: bool) -> list[RemoteFile]:
        candidates = [WEIGHTS, *(name for name in self._listed if name.endswith(".safetensors") and "/" not in name)]
        if has_index:
            candidates += indexed_files(snapshot / WEIGHTS_INDEX)
        found = self._find(candidates)
        if not found:
            raise CheckpointError(
                f"{snapshot} has no safetensors weights; pickled ones can run code and are not loaded"
            )
        names = choose_weights(snapshot, [*found, WEIGHTS_INDEX] if has_index else found)
        return self._all_of(names, found)

    def _require(self, names: Iterable[str]) -> list[RemoteFile]:
        wanted = list(names)
        return self._all_of(wanted, self._find(wanted))

    def _all_of(self, names: list[str], found: dict[str, RemoteFile]) -> list[RemoteFile]:
        for name in names:
            if name not in found:
                raise HubError(f"the server does not have {name}")
        return [found[name] for name in names]

    def _find(self, names: list[str]) -> dict[str, RemoteFile]:
        """Those that the repository has. Each is asked for by name, since a mirror's listing can be absent or old."""
        files = in_parallel(self._find_one, list(dict.fromkeys(names)))
        return {file.name: file for file in files if file}

    def _find_one(self, name: str) -> RemoteFile | None:
        is_listed = name in self._listed
        try:
            file = self._remote.find(name, is_expected=is_listed)
        except HubError:
            if is_listed or self._remote.listing is None:
                raise
            return None  # however the server says so, its listing agrees
        if file is None and is_listed:
            self._is_whole = False  # so the next start asks again
        return file

    @contextmanager
    def _naming_the_repo(self, folder: Path) -> Iterator[None]:
        """The user knows the repository's name, and not where the cache keeps it."""
        try:
            yield
        except CheckpointError as error:
            raise CheckpointError(str(error).replace(str(folder), self._request.repo)) from None
