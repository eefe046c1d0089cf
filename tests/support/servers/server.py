"""Servers for tests, on a free loopback port: one on a thread, whose insides can be seen, and the real command."""

import http.client
import json
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from headrace.registry import Model, Registry, Slot
from headrace.server.access import Access
from headrace.server.app import create_app
from headrace.server.grpc_server import serve_grpc
from headrace.server.http_server import HttpServer, HttpSettings, Service
from headrace.server.listener import listen
from headrace.tenants.roster import Roster, members_for_keys

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADRACE = [sys.executable, "-m", "headrace"]
ROOT = Path(__file__).parents[3]  # commands run here, where they can import the scripted back end
PATIENCE_SECONDS = 30


def wait_until(condition, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    with listen("127.0.0.1", 0) as listener:
        return listener.getsockname()[1]


def is_idle(llm):
    """Neither the front nor the engine holds anything for any request."""
    dispatcher, stats = llm._dispatcher, llm.stats
    return not (dispatcher.mailboxes or dispatcher.numbers or stats.running or stats.waiting or stats.used_pages)


class Server:
    def __init__(self, port):
        import openai  # late, so that the rest of this module works on machines without it

        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=120)

    def request(self, method, path, body=None, headers=None, timeout=PATIENCE_SECONDS):
        """The status and the body. `body` is bytes, or a value to send as JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=timeout)
        try:
            connection.request(method, path, data, {"content-type": "application/json", **(headers or {})})
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def post(self, path, body):
        status, data = self.request("POST", path, body)
        return status, json.loads(data)

    def post_without_reading(self, path, body):
        """The open socket of a client that has sent its request."""
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
        head += f"content-length: {len(data)}"
        connection = socket.create_connection(("127.0.0.1", self.port))
        connection.sendall(f"{head}\r\n\r\n".encode() + data)
        return connection


@contextmanager
def serve_in_thread(config, api_keys=(), grpc=False, roster=None, **access):
    """Serves the model as "test"; the server's `llm` is its AsyncLLM, and with `grpc` it has a `grpc_address`."""
    slot = Slot(config)
    llm = slot.load()
    listener = listen("127.0.0.1", 0)
    server = Server(listener.getsockname()[1])
    server.llm = llm
    server.grpc_address = f"127.0.0.1:{free_port()}"
    registry = server.registry = Registry([Model(slot, ["test", "alias"])])
    roster = roster or Roster(members_for_keys(api_keys))
    server.roster = roster
    companions = [serve_grpc(registry, server.grpc_address, roster)] if grpc else []
    settings = HttpSettings(access=Access(roster=roster, **access))
    try:
        with HttpServer(listener, settings) as http_server, server.client:
            http_server.open(Service(create_app(registry), companions))
            yield server
    finally:
        registry.loader.close()


@contextmanager
def serve_command(*arguments, program=HEADRACE, cwd=ROOT, **popen_options):
    """Runs `headrace serve`; the server has its `process` and `start_line`, and what it `said` up to that line."""
    command = [*program, "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=cwd, **popen_options) as process:
        try:
            said = ""
            while not (started := re.search(r"Serving .* at https?://127\.0\.0\.1:(\d+).*", said)):
                line = process.stderr.readline()
                assert line, f"the server did not start:\n{said}"
                said += line
            server = Server(int(started[1]))
            server.process, server.start_line, server.said = process, started[0], said
            with server.client:
                yield server
        finally:
            process.terminate()
