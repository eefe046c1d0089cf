"""A log that nobody reads holds nothing up."""

import os
import re
import socket
import subprocess
from contextlib import contextmanager, suppress

import pytest

from tests.support.backends.scripted import ScriptedBackend
from tests.support.servers.server import HEADRACE, PATIENCE_SECONDS, ROOT, Server, free_port, wait_until

LINE = b"a native library complains".ljust(99, b".") + b"\n"
LINES = 20_000  # in each step


class NoisyBackend(ScriptedBackend):
    def step(self, copies, chunks):
        for _ in range(LINES // 40):
            os.write(2, LINE * 40)
        return super().step(copies, chunks)


def fill(descriptor):
    os.set_blocking(descriptor, False)
    with suppress(BlockingIOError):
        while True:
            os.write(descriptor, b"\n" * 512)
    os.set_blocking(descriptor, True)


@contextmanager
def logging_to(descriptor, script, *flags):
    server = Server(free_port())
    backend = "tests.server.test_unread_log:NoisyBackend"
    command = [*HEADRACE, "serve", script.folder, "--backend", backend, "--port", str(server.port), *flags]
    with subprocess.Popen(command, stdout=descriptor, stderr=descriptor, cwd=ROOT) as server.process:
        os.close(descriptor)
        try:
            yield server
        finally:
            server.process.kill()


def is_healthy(server):
    try:
        return server.request("GET", "/health")[0] == 200
    except ConnectionError:
        return False


def dropped(server):
    page = server.request("GET", "/metrics")[1].decode()
    return int(float(re.search(r"^headrace:log_lines_dropped_total (.*)", page, re.MULTILINE)[1]))


def socket_pair():
    """As systemd gives a service."""
    return [end.detach() for end in socket.socketpair()]


@pytest.mark.parametrize("make", [os.pipe, socket_pair])
def test_with_a_full_log_the_server_starts_answers_counts_what_it_drops_and_exits(script, make):
    outlet, inlet = make()
    fill(inlet)
    with os.fdopen(outlet, "rb"), logging_to(inlet, script) as server:
        wait_until(lambda: is_healthy(server))
        with socket.create_connection(("127.0.0.1", server.port), PATIENCE_SECONDS) as connection:
            connection.sendall(b"a request that the front logs a warning for\r\n\r\n")
            assert b"400" in connection.recv(100)
        assert server.post("/v1/completions", {"prompt": "hi"})[1]["choices"][0]["text"] == "ok"
        assert LINES < dropped(server) < 2 * LINES + 10
        server.process.terminate()
        assert server.process.wait(PATIENCE_SECONDS) == 0


def test_a_reader_that_comes_back_gets_whole_lines_and_is_told_how_many_it_missed(script):
    outlet, inlet = os.pipe()
    with os.fdopen(outlet, "rb") as log, logging_to(inlet, script) as server:
        wait_until(lambda: is_healthy(server))
        for _ in range(2):
            server.post("/v1/completions", {"prompt": "hi", "max_tokens": 1})
        server.process.terminate()
        text = log.read()
    missed = sum(map(int, re.findall(rb"nobody read the log: (\d+)", text)))
    assert missed > 0
    assert text.count(LINE) + missed in range(2 * LINES, 2 * LINES + 3)  # a line about the load may be among them


def test_a_failed_start_exits_though_nobody_reads_why(script):
    outlet, inlet = os.pipe()
    fill(inlet)
    with os.fdopen(outlet, "rb"), logging_to(inlet, script, "--threads", "0") as server:
        assert server.process.wait(PATIENCE_SECONDS) == 1


def test_a_reader_that_has_gone_harms_nothing(script):
    outlet, inlet = os.pipe()
    os.close(outlet)
    with logging_to(inlet, script) as server:
        wait_until(lambda: is_healthy(server))
        assert server.post("/v1/completions", {"prompt": "hi"})[0] == 200
        server.process.terminate()
        assert server.process.wait(PATIENCE_SECONDS) == 0
