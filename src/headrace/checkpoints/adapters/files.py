"""From what a user calls an adapter to its files, and to a name for their contents."""

import hashlib
import os
import re
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from headrace.checkpoints.files import open_file
from headrace.checkpoints.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PICKLED_ADAPTER, gguf_models
from headrace.errors import CheckpointError

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)")
_BLOCK_BYTES = 1 << 20

Stamps = tuple[tuple[int, int], ...]  # the size of each file, and when it was last written


class AdapterFiles(NamedTuple):
    path: Path  # PEFT's folder, or a GGUF file
    stamps: Stamps
    digest: str

    def check_unchanged(self) -> None:
        stamps = _stamps(self.path)
        if stamps != self.stamps and _digest(self.path, stamps) != self.digest:
            raise CheckpointError("an adapter's files have changed since it was loaded: load it again")


def find_adapter(source: str, download_dir: str | None = None, token: str | None = None) -> AdapterFiles:
    """Blocks. `source` is a folder, a GGUF file or a hub name."""
    given = os.path.expanduser(source)  # noqa: PTH111 (pathlib raises on names that cannot be paths)
    try:
        if os.path.exists(given):  # noqa: PTH110
            path = _local(Path(given).absolute())
        elif _HUB_NAME.fullmatch(source):
            from headrace.checkpoints.hub.adapter import find_or_download_adapter  # late, as few need the hub

            path = find_or_download_adapter(source, download_dir, token)
        else:
            raise CheckpointError(f"the adapter {source[:200]!r} is not a folder, a file or a hub name")
    except OSError as error:
        raise CheckpointError(f"{error.filename or source} cannot be read: {error.strerror}") from None
    stamps = _stamps(path)
    return AdapterFiles(path, stamps, _digest(path, stamps))


def _local(path: Path) -> Path:
    if path.is_file():
        return path.parent.resolve() if path.name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) else path
    names = [file.name for file in path.iterdir() if not file.name.startswith(".")]
    if ADAPTER_WEIGHTS in names:
        return path.resolve()  # a link such as `latest` may move on
    if PICKLED_ADAPTER in names:
        raise CheckpointError(f"{path} has only pickled weights, which can run code; convert them to safetensors")
    ggufs = gguf_models(names)
    if len(ggufs) > 1:
        raise CheckpointError(f"{path} holds several GGUF files; name one: {', '.join(map(str, ggufs))}")
    if not ggufs:
        raise CheckpointError(f"{path / ADAPTER_WEIGHTS} is missing")
    return path / ggufs[0]


def _files(path: Path) -> list[Path]:
    return [path / ADAPTER_CONFIG, path / ADAPTER_WEIGHTS] if path.is_dir() else [path]


def _stamps(path: Path) -> Stamps:
    stats = [file.stat() for file in _files(path) if file.is_file()]
    return tuple((stat.st_size, stat.st_ctime_ns) for stat in stats)  # unlike mtime, no copy can carry it over


@lru_cache(1024)
def _digest(path: Path, stamps: Stamps) -> str:
    hasher = hashlib.sha256()
    for each in _files(path):
        with open_file(each) as file:
            while block := file.read(_BLOCK_BYTES):
                hasher.update(block)
    return hasher.hexdigest()
