"""`--otlp-traces-endpoint`: one span for each request."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from tests.support.backends.scripted import BACKEND
from tests.support.servers.peers import phoenix_environment
from tests.support.servers.replicas import until
from tests.support.servers.seeing import CHAT, call, otlp_receiver
from tests.support.servers.server import HEADRACE, PATIENCE_SECONDS, free_port, serve_command
from tests.support.servers.triton import Stream

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
CHATS = "/v1/chat/completions"

# Phoenix has no setting for the address of its gRPC port.
PHOENIX_ON_LOOPBACK = """
from grpc.aio._server import Server
add_port = Server.add_insecure_port
Server.add_insecure_port = lambda self, address: add_port(self, address.replace("[::]", "127.0.0.1"))
from phoenix.server.main import main
main()
"""


def traced(script, endpoint, *flags):
    flags = ["--backend", BACKEND, "--served-model-name", "test", "--otlp-traces-endpoint", endpoint, *flags]
    return serve_command(script.folder, *flags)


def test_each_request_has_one_span_which_is_sent_before_the_server_exits(script):
    port = free_port()
    with otlp_receiver() as (url, spans), traced(script, url, "--api-key", "a-key", "--grpc-port", port) as server:
        asked = CHAT | {"n": 2, "temperature": 0.5, "max_tokens": 9}
        usage = call(server, CHATS, asked, "a", x_request_id="chat", traceparent=f"00-{TRACE}-{PARENT}-01").json()[
            "usage"
        ]
        call(server, "/api/chat", CHAT, "a", x_request_id="stream", traceparent="nonsense")
        call(server, "/v1/completions", {"prompt": ["a", "b"]}, "a", x_request_id="batch")
        call(server, CHATS, CHAT, x_request_id="keyless")
        call(server, CHATS, CHAT, "a", x_request_id="unsampled", traceparent=f"00-{TRACE}-{PARENT}-00")
        call(server, "/health")
        with Stream(f"127.0.0.1:{port}", {"authorization": "Bearer a-key"}) as stream:
            stream.ask(options={"request_id": "grpc"}, text_input="locker")

    assert sorted(span["gen_ai.request.id"] for span in spans) == ["batch", "chat", "grpc", "keyless", "stream"]
    by_id = {span["gen_ai.request.id"]: span for span in spans}
    expected = {
        "name": "llm_request",
        "trace": TRACE,
        "parent": PARENT,
        "service.name": "headrace",
        "headrace.tenant": "key-1",
        "gen_ai.response.model": "test",
        "gen_ai.request.n": 2,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.max_tokens": 9,
        "gen_ai.usage.prompt_tokens": usage["prompt_tokens"],
        "gen_ai.usage.completion_tokens": usage["completion_tokens"],
    }
    assert {name: by_id["chat"][name] for name in expected} == expected
    assert 0 < by_id["chat"]["gen_ai.latency.time_to_first_token"] <= by_id["chat"]["gen_ai.latency.e2e"]
    assert by_id["stream"]["parent"] == ""
    assert by_id["keyless"]["http.response.status_code"] == 401
    assert (by_id["grpc"]["headrace.tenant"], by_id["grpc"]["gen_ai.usage.completion_tokens"]) == ("key-1", 2)
    assert "locker" not in str(spans)
    assert "a-key" not in str(spans)


def test_a_receiver_that_is_down_costs_no_request_and_no_clean_exit(script):
    with traced(script, f"127.0.0.1:{free_port()}") as server:
        assert call(server, CHATS, CHAT).status_code == 200
        server.process.terminate()
        assert server.process.wait(PATIENCE_SECONDS) == 0


def refusal(command, endpoint):
    flags = ["serve", "no-model", "--port", "0", "--otlp-traces-endpoint", endpoint]
    result = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert result.returncode == 1
    return result.stderr


def test_a_wrong_endpoint_is_refused_before_the_model_loads():
    assert "--otlp-traces-endpoint must be a URL" in refusal(HEADRACE, "localhost:port")


def test_without_the_extra_the_server_starts_and_says_how_to_get_it(script, tmp_path):
    (tmp_path / "opentelemetry.py").write_text("raise ImportError")
    flags = ["--backend", BACKEND, "--otlp-traces-endpoint", "localhost:4317"]
    with serve_command(script.folder, *flags, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as server:
        assert "pip install '.[otel]'" in server.said
        assert call(server, CHATS, CHAT | {"model": ""}).status_code == 200


@pytest.fixture(scope="module")
def phoenix(tmp_path_factory):
    """A client of its API, and its endpoint for each of OTLP's transports."""
    url, grpc_port = f"http://127.0.0.1:{free_port()}", free_port()
    settings = {
        "HOST": "127.0.0.1",
        "PORT": url.rpartition(":")[2],
        "GRPC_PORT": str(grpc_port),
        "WORKING_DIR": str(tmp_path_factory.mktemp("phoenix")),
        "TELEMETRY_ENABLED": "false",
        "ALLOW_EXTERNAL_RESOURCES": "false",
        "ALLOWED_SANDBOX_PROVIDERS": "NONE",
        "DISABLE_AGENT_ASSISTANT": "true",
        "ENABLE_MCP_SERVER": "false",
    }
    environment = os.environ | {f"PHOENIX_{name}": value for name, value in settings.items()}
    command = [phoenix_environment() / "bin/python", "-c", PHOENIX_ON_LOOPBACK, "serve"]

    def is_up():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return client.get("/healthz").is_success

    with subprocess.Popen(command, env=environment) as process, httpx.Client(base_url=url, timeout=60) as client:
        try:
            until(is_up, 300)
            yield client, {"grpc": f"grpc://127.0.0.1:{grpc_port}", "http": f"{url}/v1/traces"}
        finally:
            process.terminate()


@pytest.mark.full
@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_a_real_receiver_gets_one_span_for_each_request(script, phoenix, transport):
    client, endpoints = phoenix
    ids = [f"{transport}-{number}" for number in range(40)]

    def ask(request_id):
        body = CHAT | {"stream": request_id.endswith("1")}
        call(server, CHATS, body, x_request_id=request_id).raise_for_status()

    def received():
        spans = client.get("/v1/projects/default/spans", params={"limit": 1000}).json().get("data", [])
        found = [span["attributes"]["gen_ai.request.id"] for span in spans if span["name"] == "llm_request"]
        return [each for each in found if each.startswith(transport)]

    with traced(script, endpoints[transport]) as server, ThreadPoolExecutor(4) as pool:
        list(pool.map(ask, ids))
        until(lambda: len(received()) >= len(ids), 120)
    assert sorted(received()) == sorted(ids)
