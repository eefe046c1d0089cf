"""The tenants of a server: whose each key is, and what each has used."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from headrace.tenants import SOLE_TENANT, Tenant, label_of
from headrace.tenants.account import Account
from headrace.tenants.usage import Usage

KEY_HEADERS = (b"authorization", b"x-api-key")


class Member(NamedTuple):
    tenant: Tenant
    key_hashes: Sequence[bytes]


def hash_key(key: str | bytes) -> bytes:
    """A header cannot carry the line end that a key from a file often has."""
    return hashlib.sha256(os.fsencode(key).strip()).digest()


def members_for_keys(keys: Iterable[str]) -> list[Member]:
    """Each is a tenant, named for its place in the list, which reveals nothing of it. The first is the operator."""
    return [
        Member(Tenant(f"key-{place}", is_operator=place == 1), [hash_key(key)])
        for place, key in enumerate(keys, start=1)
    ]


class Roster:
    """With no members, everybody is the one tenant. An account is kept by name, so it outlasts `replace`."""

    def __init__(self, members: Sequence[Member] = ()) -> None:
        self.needs_key = bool(members)
        self.accounts: defaultdict[str, Account] = defaultdict(Account)
        self.replace(members)

    def replace(self, members: Sequence[Member]) -> None:
        """Safe from any thread."""
        tenants: dict[bytes, Tenant] = {}
        for member in members:
            for key_hash in member.key_hashes:
                tenants.setdefault(key_hash, member.tenant)
        self._tenants = tenants
        self._names = [member.tenant.name for member in members]

    def tenant_of(self, headers: Mapping[bytes, bytes]) -> Tenant | None:
        """Whose key a request bears. The look-up is by hash, so its time tells nothing of any key."""
        if not self.needs_key:
            return SOLE_TENANT
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"bearer" and (tenant := self._find(key)):
            return tenant
        return self._find(headers.get(b"x-api-key", b""))

    def usage_seen_by(self, tenant: Tenant) -> dict[str, Usage]:
        """By label. Only an operator sees that of others."""
        names = [tenant.name, *self._names, *self.accounts] if tenant.is_operator else [tenant.name]
        return {label_of(name): self.accounts[name].usage for name in names}

    def _find(self, key: bytes) -> Tenant | None:
        return self._tenants.get(hash_key(key)) if key.strip() else None
