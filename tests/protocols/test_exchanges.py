"""How a request is held while it is answered, on every HTTP protocol."""

import http.client
import threading

import pytest

from headrace.protocols import parsing
from tests.support.servers.server import is_idle, wait_until
from tests.support.servers.ways import RefusedError, on, read_events

PROTOCOLS = ("openai", "responses", "anthropic", "ollama", "fastchat")


def leases(server):
    return server.registry.find().slot.leases


@on(*PROTOCOLS, "http", streams=[True])
def test_a_stream_tells_nginx_not_to_hold_it_back(way, server):
    with way.start(server) as connection:
        response = http.client.HTTPResponse(connection)
        response.begin()
        assert response.getheader("X-Accel-Buffering") == "no"


@on(*PROTOCOLS)
def test_a_lease_ends_however_its_request_does(way, server, script, monkeypatch):
    way.ask(server)
    wait_until(lambda: leases(server) == 0)

    with pytest.raises(RefusedError):
        way.ask(server, temperature=99)
    wait_until(lambda: leases(server) == 0)

    script.say_for_ever()
    with way.start(server, max_tokens=8000):
        wait_until(lambda: server.llm.stats.running == 1)
        assert leases(server) == 1
    wait_until(lambda: leases(server) == 0 and is_idle(server.llm))

    monkeypatch.setattr(server.llm, "add_request", None)
    assert b"internal error" in server.request("POST", *way.request())[1]
    wait_until(lambda: leases(server) == 0)


@on(*PROTOCOLS, streams=[False])
def test_only_a_large_body_is_parsed_off_the_loop(way, server, monkeypatch):
    threads = []
    parse_object = parsing.parse_object

    def recording(*arguments):
        threads.append(threading.current_thread().name)
        return parse_object(*arguments)

    monkeypatch.setattr(parsing, "parse_object", recording)
    path, body = way.request()
    read_events(*server.request("POST", path, body))
    read_events(*server.request("POST", path, body | {"filler": [0] * 100_000}))
    assert [name.startswith("large-bodies") for name in threads] == [False, True]
