"""What one client can learn of another through a protocol."""

import http.client
import json

import ollama

from tests.support.servers.server import serve_in_thread, wait_until
from tests.support.servers.ways import on, read_events


def computed_by(server, send):
    before = server.llm.stats.computed_tokens
    send()
    return server.llm.stats.computed_tokens - before


@on("openai", "responses", "anthropic", "ollama", "fastchat", streams=[False])
def test_only_requests_with_one_salt_share_a_prompt(way, server):
    path, body = way.request(f"salted {way}".ljust(200, "x"))

    def is_shared(salt):
        salted = body | {"cache_salt": salt, "raw": False}
        return computed_by(server, lambda: read_events(*server.request("POST", path, salted))) < 100

    assert [is_shared(salt) for salt in ("a", "a", "b", None, "b")] == [False, True, False, False, True]


def test_ollamas_client_can_send_a_salt_among_its_options(server):
    def is_shared(salt):
        prompt = "salted by option".ljust(200, "x")
        return computed_by(server, lambda: client.generate("test", prompt, options={"cache_salt": salt})) < 100

    with ollama.Client(server.url) as client:
        assert [is_shared(salt) for salt in "aab"] == [False, True, False]


def test_only_the_operator_sees_the_load_of_others(script):
    def loads(key):
        bearer = {"authorization": f"Bearer {key}"}
        load = json.loads(server.request("GET", "/load", headers=bearer)[1])
        status = json.loads(server.request("POST", "/worker_get_status", headers=bearer)[1])
        return load["server_load"], status["queue_length"]

    script.say_for_ever()
    with serve_in_thread(script.config(), ["operator", "busy", "other"]) as server:
        busy = http.client.HTTPConnection("127.0.0.1", server.port)
        body = json.dumps({"prompt": "hi", "max_tokens": 8000, "n": 2})
        busy.request(
            "POST", "/v1/completions", body, {"authorization": "Bearer busy", "content-type": "application/json"}
        )
        try:
            wait_until(lambda: server.llm.stats.running == 2)
            assert [loads(key) for key in ("operator", "busy", "other")] == [(2, 2), (2, 2), (0, 0)]
        finally:
            busy.close()
