"""A server with known delays and faults, which owes nothing to ours."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager

from aiohttp import web

DONE = b"data: [DONE]\n\n"


def event(**fields):
    return b"data: " + json.dumps(fields).encode() + b"\n\n"


def delta(**fields):
    return event(choices=[{"index": 0, "delta": fields}])


def usage(completion_tokens, prompt_tokens=10):
    return event(choices=[], usage={"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens})


OK = (delta(content="ok"), usage(1), DONE)


class Mock:
    """Each POST is answered by `script(number)`: bytes to send, seconds from the request to wait for, or awaitables.

    A script may instead give a whole response, or None among its steps to cut the connection.
    """

    def __init__(self, script, pages):
        self.script, self.pages = script, {"/v1/models": json.dumps({"data": [{"id": "mock"}]}), **pages}
        self.bodies, self.headers = [], []
        self.get_headers = []
        self.open = self.most_open = 0

    async def get(self, request):
        self.get_headers.append(request.headers)
        page = self.pages.get(request.path)
        if page is None:
            return web.Response(status=404)
        return page() if callable(page) else web.Response(text=page)

    async def post(self, request):
        self.bodies.append(await request.json())
        self.headers.append(request.headers)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            steps = self.script(len(self.bodies) - 1)
            return steps if isinstance(steps, web.Response) else await self._stream(request, steps)
        finally:
            self.open -= 1

    async def _stream(self, request, steps):
        now = asyncio.get_running_loop().time
        began, response = now(), web.StreamResponse()
        await response.prepare(request)
        for step in steps:
            if step is None:
                request.transport.close()
            elif isinstance(step, bytes):
                await response.write(step)
            else:
                await (asyncio.sleep(began + step - now()) if isinstance(step, float) else step)
        return response


@contextmanager
def mock_server(script=lambda number: OK, pages=None):
    mock, loop = Mock(script, pages or {}), asyncio.new_event_loop()
    app = web.Application()
    app.add_routes([web.get("/{path:.*}", mock.get), web.post("/{path:.*}", mock.post)])
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
    listener = socket.create_server(("127.0.0.1", 0))
    mock.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.SockSite(runner, listener, backlog=1024).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield mock
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()
