"""What needs neither a key nor a model, and tells nothing: the sign of life, and the page without its figures."""

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.server.page import page
from headrace.server.paths import LIVE


class Lobby:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["method"] in ("GET", "HEAD"):
            if scope["path"] == LIVE:
                app = Response()
            elif scope["path"] == "/" and _is_from_browser(scope):
                app = page()
        await app(scope, receive, send)


def _is_from_browser(scope: Scope) -> bool:
    """Ollama's clients ask for the same path, and expect its text. Java asks for HTML by default."""
    headers = Headers(scope=scope)
    return "text/html" in headers.get("accept", "") and not headers.get("user-agent", "").startswith("Java")
