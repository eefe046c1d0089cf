"""Which web pages may call the server."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_LOCAL_ORIGIN = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?|(app|file|tauri|vscode-file|vscode-webview)://.*"


@dataclass(frozen=True)
class Cors:
    origins: Sequence[str] | None = None  # None admits only the pages and apps of this machine
    methods: Sequence[str] = ("*",)
    headers: Sequence[str] = ("*",)
    credentials: bool = False


def with_cors(app: ASGIApp, cors: Cors) -> ASGIApp:
    local_only = cors.origins is None
    for_pages = CORSMiddleware(
        app, cors.origins or (), cors.methods, cors.headers, cors.credentials, _LOCAL_ORIGIN if local_only else None
    )
    # Leaving the CORS headers out only hides the reply: some routes take a body that a page may post unasked.
    refuse = JSONResponse({"error": "pages of other sites may not call this server: see --allowed-origins"}, 403)

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin") if scope["type"] == "http" else None
        if origin is None:  # not from a browser, so its tokens need not pass through the middleware
            await app(scope, receive, send)
        elif local_only and not re.fullmatch(_LOCAL_ORIGIN, origin):
            await refuse(scope, receive, send)
        else:
            await for_pages(scope, receive, send)

    return route
