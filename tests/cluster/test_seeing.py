"""With replicas, a request is still reported once, and the page still has all its figures."""

import json
import subprocess
import threading

import pytest

from tests.support.backends.scripted import BACKEND
from tests.support.servers.replicas import until
from tests.support.servers.seeing import CHAT, call, otlp_receiver, total
from tests.support.servers.server import serve_command

CHATS = "/v1/chat/completions"


@pytest.mark.full
def test_the_gateway_reports_what_the_replicas_did(script, ray_home):
    flags = ["--backend", BACKEND, "--served-model-name", "test", "-dp", 2, "--threads", 1, "--root-path", "/llm"]
    flags += ["--api-key", "ops-key", "chat-key", "--access-log", "json", "--enable-force-include-usage"]
    with (
        otlp_receiver() as (url, spans),
        serve_command(script.folder, *flags, "--otlp-traces-endpoint", url, stdout=subprocess.PIPE) as server,
    ):
        threading.Thread(target=server.process.stderr.read, daemon=True).start()
        reply = call(server, f"/llm{CHATS}", CHAT, "chat", x_request_id="one")
        line = json.loads(server.process.stdout.readline())
        assert reply.headers["x-request-id"] == "one"
        assert (line["request_id"], line["tenant"], line["route"], line["model"]) == ("one", "key-2", CHATS, "test")
        assert line["prompt_tokens"] == reply.json()["usage"]["prompt_tokens"]
        assert line["first_token_seconds"] > 0

        script.say_for_ever()
        with server.client.with_options(api_key="chat-key").chat.completions.create(**CHAT, stream=True) as stream:
            assert next(chunk for chunk in stream if chunk.choices[0].delta.content).usage.completion_tokens
        line = json.loads(server.process.stdout.readline())
        assert (line["status"], line["model"]) == (499, "test")
        assert line["generation_tokens"] > 0

        page = call(server, "/metrics", tenant="ops").text
        assert total(page, "headrace:http_requests_total", route=CHATS, model_name="test") == 2
        assert total(page, "headrace:tenant_requests_total", tenant="key-2") == 2

        overview = call(server, "/overview?findings", tenant="ops").json()
        assert [engine["model"] for engine in overview["engines"]] == ["test", "test"]
        assert "1 of 'key-2'" in overview["findings"][0]["detail"]
        own = call(server, "/overview?findings", tenant="chat").json()
        assert [tenant["name"] for tenant in own["tenants"]] == ["key-2"]
        assert [engine["memory_bytes"] for engine in own["engines"]] == [None, None]
        assert "<title>" in call(server, "/llm", accept="text/html").text
        assert CHATS in call(server, "/openapi.json", tenant="chat").json()["paths"]
        until(lambda: len(spans) >= 4)
    assert [span["http.response.status_code"] for span in spans if span["name"] == "llm_request"] == [200, 499]
