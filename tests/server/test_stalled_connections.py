"""A client that stops sending is cut off within 60 s. The server runs on a loop whose clock the tests move."""

import asyncio
import http.client
import select
import socket
import ssl
from contextlib import ExitStack, contextmanager

import pytest
import trustme

from headrace.protocols.failures import plain_error
from headrace.protocols.http import Endpoint
from headrace.server.http_server import HttpServer, HttpSettings, Service
from headrace.server.listener import listen
from tests.support.backends.scripted import BACKEND
from tests.support.servers.server import PATIENCE_SECONDS, serve_command

GET = b"GET / HTTP/1.1\r\n\r\n"
POST = b"POST / HTTP/1.1\r\ncontent-length: 10\r\n\r\n"
REFUSED_POST = POST.replace(b"\r\n\r\n", b"\r\nhost: other.example\r\n\r\n")
SLOW = b"GET /slow HTTP/1.1\r\n\r\n"
SLOW_SECONDS = 300


class SteppedLoop(asyncio.SelectorEventLoop):
    now = 0.0

    def time(self):
        return self.now


async def count_the_body(exchange):
    if exchange.scope["path"] == "/slow":
        await asyncio.sleep(SLOW_SECONDS)
    await exchange.reply(len(exchange.body))


class Rig:
    def __init__(self, loop, server, port, cleanup):
        self._loop = loop
        self._server = server
        self._port = port
        self._cleanup = cleanup

    def finish_loading(self):
        self._server.open(Service(Endpoint(count_the_body, plain_error)))

    def connect(self, data=b""):
        connection = self._cleanup.enter_context(socket.create_connection(("127.0.0.1", self._port), PATIENCE_SECONDS))
        connection.sendall(data)
        self.wait(0)
        return connection

    def wait(self, seconds):
        async def step():
            for second in range(seconds + 1):
                self._loop.now += min(second, 1)
                for _ in range(10):  # for all that is ready to be handled
                    await asyncio.sleep(0)

        asyncio.run_coroutine_threadsafe(step(), self._loop).result()

    def let_time_run(self):
        self._loop.now += 0.1
        self._loop.call_soon_threadsafe(self.let_time_run)


@contextmanager
def rigged(loaded=True, **settings):
    loop = SteppedLoop()
    with pytest.MonkeyPatch.context() as patch, ExitStack() as cleanup:
        patch.setattr("uvloop.run", loop.run_until_complete)
        cleanup.callback(loop.close)
        listener = cleanup.enter_context(listen("127.0.0.1", 0))
        port = listener.getsockname()[1]
        server = cleanup.enter_context(HttpServer(listener, HttpSettings(**settings)))
        rig = Rig(loop, server, port, cleanup)
        cleanup.callback(loop.call_soon_threadsafe, rig.let_time_run)
        if loaded:
            rig.finish_loading()
        yield rig


@pytest.fixture
def rig():
    with rigged() as rig:
        yield rig


def is_quiet(connection):
    return not select.select([connection], [], [], 0)[0]


def the_rest(connection):
    """All that comes until the server closes. The clock stands still, so one that is still open fails the test."""
    with connection.makefile("rb") as stream:
        return stream.read()


def reply(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


@pytest.mark.parametrize(
    ("sent", "last_words"),
    [
        (b"", b""),
        (b"\r\n", b""),
        (b"GET / HT", b"HTTP/1.1 408"),
        (POST[:-2], b"HTTP/1.1 408"),
        (POST + b"12345", b"HTTP/1.1 408"),
        (b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n", b"HTTP/1.1 408"),
    ],
)
def test_a_client_that_falls_silent_is_cut_off_within_a_minute(rig, sent, last_words):
    connection = rig.connect(sent)
    rig.wait(50)
    assert is_quiet(connection)
    rig.wait(10)
    assert the_rest(connection)[:12] == last_words


def test_a_head_that_trickles_in_earns_no_time(rig):
    connection = rig.connect(b"GET / HTTP/1.1\r\n")
    for _ in range(5):
        rig.wait(10)
        connection.sendall(b"a: b\r\n")
    rig.wait(10)
    assert b"60 s" in the_rest(connection)


def test_a_slow_but_steady_upload_goes_on(rig):
    connection = rig.connect(POST)
    for _ in range(10):
        rig.wait(50)
        connection.sendall(b"a")
    assert reply(connection) == (200, b"10")


@pytest.mark.parametrize("behind", [b"", b"GET / HT", POST + b"12345"])
def test_a_long_wait_for_an_answer_goes_on_even_with_half_a_request_behind_it(rig, behind):
    connection = rig.connect(SLOW + behind)
    rig.wait(SLOW_SECONDS + 1)
    assert reply(connection) == (200, b"0")
    rig.wait(60)
    assert is_quiet(connection) if not behind else b"408" in the_rest(connection)


def test_a_client_that_waits_for_the_model_to_send_its_body_goes_on():
    large = b"POST / HTTP/1.1\r\ncontent-length: 100001\r\n\r\n" + b"a" * 100_000
    with rigged(loaded=False) as rig:
        held_back = rig.connect(large)
        asking = rig.connect(POST.replace(b"\r\n\r\n", b"\r\nexpect: 100-continue\r\n\r\n"))
        rig.wait(200)
        rig.finish_loading()
        rig.wait(50)
        held_back.sendall(b"a")
        asking.sendall(b"0123456789")
        assert [reply(held_back), reply(asking)] == [(200, b"100001"), (200, b"10")]


def test_the_rest_of_a_refused_request_earns_no_time(rig):
    connection = rig.connect(REFUSED_POST)
    assert reply(connection)[0] == 403
    for _ in range(5):
        rig.wait(10)
        connection.sendall(b"a")
    rig.wait(10)
    assert the_rest(connection) == b""


@pytest.mark.parametrize(("first", "afterwards"), [(GET, b""), (GET, b"\r\n"), (REFUSED_POST, b"0123456789")])
def test_between_requests_a_connection_lasts_as_long_as_keep_alive_says(first, afterwards):
    with rigged(keep_alive_seconds=120) as rig:
        connection = rig.connect(first)
        reply(connection)
        connection.sendall(afterwards)
        rig.wait(119)
        assert is_quiet(connection)
        rig.wait(2)
        assert the_rest(connection) == b""


def test_a_tls_handshake_counts_towards_the_same_minute():
    authority = trustme.CA()
    ours = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(ours)
    theirs = ssl.create_default_context()
    authority.configure_trust(theirs)
    with rigged(tls=ours) as rig:
        unfinished = [rig.connect(), rig.connect(b"\x16\x03\x01\x02\x00\x01")]
        late = rig.connect()
        rig.wait(50)
        assert all(map(is_quiet, unfinished))
        with theirs.wrap_socket(late, server_hostname="localhost") as secure:
            rig.wait(10)
            assert [the_rest(connection) for connection in (*unfinished, secure)] == [b""] * 3
            assert socket.socket.recv(secure, 1) == b""  # below TLS too, though we never said goodbye


def test_vllms_variable_sets_how_long_an_idle_connection_is_kept(script, monkeypatch):
    monkeypatch.setenv("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "0")
    with (
        serve_command(script.folder, "--backend", BACKEND) as server,
        socket.create_connection(("127.0.0.1", server.port), PATIENCE_SECONDS) as connection,
    ):
        connection.sendall(GET)
        assert the_rest(connection).startswith(b"HTTP/1.1 200")
