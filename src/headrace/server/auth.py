"""API keys."""

import hashlib
import hmac
import os
from collections.abc import Collection, Sequence

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send


def require_key(app: ASGIApp, keys: Sequence[str], open_paths: Collection[str]) -> ASGIApp:
    """Answer 401 unless a request bears one of the keys. `OPTIONS` needs none: browsers send it without."""
    digests = [hashlib.sha256(os.fsencode(key)).digest() for key in keys]  # of equal length, whatever the keys'
    refuse = JSONResponse({"error": "Unauthorized"}, 401, {"www-authenticate": "Bearer"})

    def bears_key(scope: Scope) -> bool:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        given = hashlib.sha256(key.encode("latin-1")).digest()
        return scheme.lower() == "bearer" and any(hmac.compare_digest(given, digest) for digest in digests)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        allowed = scope["method"] == "OPTIONS" or scope["path"] in open_paths or bears_key(scope)
        await (app if allowed else refuse)(scope, receive, send)

    return guarded
