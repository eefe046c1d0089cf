"""Who may call the server, as the operator has set it. `guard.py` enforces it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from headrace.errors import ConfigError
from headrace.tenants.roster import Member, Roster, members_for_keys


@dataclass(frozen=True, kw_only=True)
class Access:
    roster: Roster = field(default_factory=Roster)
    open_worker_routes: bool = False
    open_metrics: bool = False

    # The names, besides this machine's, by which a request without a key may call. None checks only over loopback.
    hosts: Sequence[str] | None = None

    # The web pages that may call. None admits those of this machine, and any that has a key.
    origins: Sequence[str] | None = None
    methods: Sequence[str] = ("*",)
    headers: Sequence[str] = ("*",)
    credentials: bool = False


def members_from(keys: Sequence[str] | None, file: str | Path | None) -> list[Member]:
    """The tenants of a file, or else one for each key."""
    keys = keys or _keys_from_environment()
    if file is None:
        return members_for_keys(keys)
    if keys:
        raise ConfigError("--tenants cannot go with --api-key or VLLM_API_KEY: put those keys in its file")
    from headrace.tenants.file import read_tenants  # late, as it imports YAML

    return read_tenants(file)


def _keys_from_environment() -> list[str]:
    key = os.environ.get("VLLM_API_KEY")
    if key is None:
        return []
    if not key.strip():  # as from a secret that was not filled in
        raise ConfigError("VLLM_API_KEY is empty: give it a key, or unset it to serve without one")
    return [key]
