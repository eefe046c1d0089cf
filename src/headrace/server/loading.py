"""What stands in for the app while the model loads."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.errors import EngineDeadError
from headrace.protocols.failures import to_failure
from headrace.server.paths import is_health_check
from headrace.server.refusals import refuse


class Loading:
    """Health checks get a 503 at once, and other requests wait."""

    def __init__(self) -> None:
        self._app: ASGIApp | None = None
        self._ended = asyncio.Event()

    def open(self, app: ASGIApp) -> None:
        self._app = app
        self._ended.set()

    def give_up(self) -> None:
        self._ended.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._app is None and not is_health_check(scope):
            await self._ended.wait()
        if self._app is None:
            cause = "the server has stopped before its model loaded" if self._ended.is_set() else "the model is loading"
            await refuse(scope, send, to_failure(EngineDeadError(cause)))
        else:
            await self._app(scope, receive, send)
