"""API keys."""

import hashlib
import hmac
import os
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class Keys:
    def __init__(self, keys: Sequence[str]) -> None:
        self._digests = [hashlib.sha256(os.fsencode(key)).digest() for key in keys]  # of equal length

    def accept(self, authorization: str) -> bool:
        """Whether the value of an `authorization` header bears one of the keys."""
        scheme, _, key = authorization.partition(" ")
        given = hashlib.sha256(key.encode("latin-1", errors="replace")).digest()
        matches = [hmac.compare_digest(given, digest) for digest in self._digests]  # all, whichever it is
        return scheme.lower() == "bearer" and any(matches)


def require_key(app: ASGIApp, keys: Keys) -> ASGIApp:
    """Answer 401 unless a request bears one of the keys. `OPTIONS` needs none: browsers send it without."""
    refuse = JSONResponse({"error": "Unauthorized"}, 401, {"www-authenticate": "Bearer"})

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        allowed = scope.get("method") == "OPTIONS" or keys.accept(Headers(scope=scope).get("authorization", ""))
        await (app if allowed else refuse)(scope, receive, send)

    return guarded
