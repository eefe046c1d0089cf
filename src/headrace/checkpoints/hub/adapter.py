"""Finds a repository's PEFT adapter in the cache, or downloads it there."""

import os
from pathlib import Path

from headrace.checkpoints.hub.cache import RepoCache
from headrace.checkpoints.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from headrace.errors import CheckpointError

_NEEDED = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)


def find_or_download_adapter(repo: str, download_dir: str | None, token: str | None) -> Path:
    cache = RepoCache(repo, "main", download_dir)
    snapshot = cache.snapshot(cache.commit())
    if all((snapshot / name).is_file() for name in _NEEDED):
        return snapshot

    # Imported late: they load the hub's library, which reads this setting as it loads.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from headrace.checkpoints.hub.remote import HubError, Remote
    from headrace.checkpoints.hub.transfers import Transfers

    remote = Remote(repo, "main", token)
    try:
        files = []
        for name in _NEEDED:
            file = remote.find(name, is_expected=False)
            if file is None:
                raise HubError(f"the server does not have {name}")
            files.append(file)
        transfers = Transfers(remote, cache, files[0].commit)
        transfers.fetch(files, announced_as=repo)
    except HubError as error:
        raise CheckpointError(f"the adapter {repo} is not on this machine and cannot be downloaded: {error}") from None
    finally:
        remote.stop()
    cache.point_to(transfers.commit)
    return transfers.snapshot
