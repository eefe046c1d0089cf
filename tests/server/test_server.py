import json

import pytest

import headrace
from tests.support.servers.server import is_idle, serve_in_thread, wait_until

LONG = {"prompt": "hi", "max_tokens": 8000}


def test_health_version_and_an_unknown_route(server):
    assert server.request("GET", "/health") == server.request("POST", "/ping") == (200, b"")
    assert json.loads(server.request("GET", "/version")[1]) == {"version": headrace.__version__}
    status, reply = server.post("/v1/unknown", {})
    assert (status, "/v1/unknown" in reply["error"]["message"]) == (404, True)


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("POST", "/api/unknown", 404), ("GET", "/api", 404), ("GET", "/api/chat", 405), ("POST", "/v2/unknown", 404)],
)
def test_ollama_and_triton_get_a_missing_route_as_a_plain_error(server, method, path, status):
    given, reply = server.request(method, path)
    assert (given, type(json.loads(reply)["error"])) == (status, str)


def test_fastchat_and_openai_get_a_missing_route_in_their_forms(server):
    assert "/worker_unknown" in server.post("/worker_unknown", {})[1]["text"]
    assert server.post("/apiary", {})[1]["error"]["code"] == 404
    assert "takes POST" in json.loads(server.request("GET", "/v1/completions")[1])["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_costing_compute(server, script, stream, caplog):
    script.say_for_ever()
    with server.post_without_reading("/v1/completions", LONG | {"prompt": ["a", "b"], "n": 2, "stream": stream}):
        wait_until(lambda: server.llm.stats.running == 4)
    wait_until(lambda: is_idle(server.llm))
    assert not caplog.records


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_while_queued_is_dropped(script, stream):
    script.say_for_ever()
    with serve_in_thread(script.config(max_num_seqs=1)) as server:
        with server.post_without_reading("/v1/completions", LONG):
            wait_until(lambda: server.llm.stats.running == 1)
            with server.post_without_reading("/v1/completions", LONG | {"stream": stream}):
                wait_until(lambda: server.llm.stats.waiting == 1)
            wait_until(lambda: (server.llm.stats.running, server.llm.stats.waiting) == (1, 0))
        wait_until(lambda: is_idle(server.llm))


def test_a_client_that_does_not_read_holds_up_neither_the_engine_nor_others(server, script):
    script.say(end="ok")
    megabytes = {"prompt": "hi", "max_tokens": 2000, "n": 16, "logprobs": 20, "stream": True}
    steps = server.llm.stats.steps
    with server.post_without_reading("/v1/completions", megabytes):
        wait_until(lambda: server.llm.stats.steps >= steps + 2000)
        assert server.client.completions.create(model="test", prompt="hi", max_tokens=2).choices[0].text == "okok"


def test_keys_guard_every_route_but_health(script):
    with serve_in_thread(script.config(), api_keys=["first", "second"]) as server:
        for authorization in ("", "Bearer", "Bearer secon", "Basic second", "Bearer é"):
            for path in ("/v1/models", "/version", "/unknown"):
                reply = server.request("GET", path, headers={"authorization": authorization})
                assert reply == (401, b'{"error":"Unauthorized"}')
        assert server.request("GET", "/health")[0] == 200
        client = server.client.with_options(api_key="second")
        assert client.completions.create(model="test", prompt="hi").choices[0].text == "ok"
