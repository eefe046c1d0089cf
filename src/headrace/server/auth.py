"""API keys. Each is a tenant, and the first is the operator's."""

import hashlib
import os
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.tenants import SOLE_TENANT, Tenant, current_tenant


class Keys:
    """A tenant is named for its key's place in the list, which every replica agrees on and which reveals no key."""

    def __init__(self, keys: Sequence[str]) -> None:
        # Looking up digests, not keys, takes a time that says nothing about how close a guess was.
        self._tenants: dict[bytes, Tenant] = {}
        for place, key in enumerate(keys, start=1):
            tenant = Tenant(f"key-{place}", is_operator=place == 1)
            self._tenants.setdefault(_digest(os.fsencode(key)), tenant)

    def tenant_of(self, authorization: str) -> Tenant | None:
        """Whose key the value of an `authorization` header bears. With no keys, everybody is the one tenant."""
        if not self._tenants:
            return SOLE_TENANT
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() != "bearer":
            return None
        return self._tenants.get(_digest(key.encode("latin-1", errors="replace")))


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def require_key(app: ASGIApp, keys: Keys) -> ASGIApp:
    """Answer 401 unless a request bears one of the keys. `OPTIONS` needs none: browsers send it without."""
    refuse = JSONResponse({"error": "Unauthorized"}, 401, {"www-authenticate": "Bearer"})

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        tenant = keys.tenant_of(Headers(scope=scope).get("authorization", ""))
        if tenant:
            current_tenant.set(tenant)
        allowed = tenant or scope.get("method") == "OPTIONS"
        await (app if allowed else refuse)(scope, receive, send)

    return guarded
