"""API keys. Each is a tenant, and the first is the operator's."""

import hashlib
import hmac
import os
from collections.abc import Sequence

from headrace.tenants import SOLE_TENANT, Tenant


class Keys:
    """A tenant is named for its key's place in the list, which reveals nothing of the key."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._tenants: dict[bytes, Tenant] = {}  # by digest, since those are all of one length
        for place, key in enumerate(keys, start=1):
            tenant = Tenant(f"key-{place}", is_operator=place == 1)
            self._tenants.setdefault(_digest(os.fsencode(key)), tenant)

    def tenant_of(self, authorization: str) -> Tenant | None:
        """Whose key the value of an `authorization` header bears. With no keys, everybody is the one tenant."""
        if not self._tenants:
            return SOLE_TENANT
        scheme, _, key = authorization.partition(" ")
        given = _digest(key.encode("latin-1", errors="replace"))
        found = None
        for digest, tenant in self._tenants.items():  # all of them, so that the time tells nothing
            if hmac.compare_digest(given, digest):
                found = tenant
        return found if scheme.lower() == "bearer" else None


def _digest(key: bytes) -> bytes:
    """A header cannot carry the line end that a key from a file often has."""
    return hashlib.sha256(key.strip()).digest()
