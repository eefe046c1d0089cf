"""`headrace serve` with several models, and with none. Each scripted model answers with its own letter."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone

import ollama
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from starlette.testclient import TestClient
from tritonclient.utils import InferenceServerException

from headrace.cli.main import main
from headrace.registry import Registry
from headrace.server.app import create_app
from headrace.server.operators import objection_to_change
from headrace.tenants import SOLE_TENANT, Tenant
from tests.support.backends.scripted import BACKEND, ScriptedModel
from tests.support.servers.ollama_registry import serve_registry
from tests.support.servers.server import free_port, serve_command, wait_until

ROOM_FOR_TWO = ["--backend", BACKEND, "--engine-memory-bytes", "400M", "--memory-budget", "1000M"]
HI = [{"role": "user", "content": "hi"}]


def scripted(folder, letter):
    folder.mkdir(parents=True)
    model = ScriptedModel(folder)
    model.say(letter)
    return model


def answer(server, name):
    return server.client.completions.create(model=name, prompt="hi").choices[0].text


def running(server):
    return [
        model["name"].removesuffix(":latest") for model in json.loads(server.request("GET", "/api/ps")[1])["models"]
    ]


def engines(server):
    return psutil.Process(server.process.pid).children()


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """A server that was given no model. Its folder has a, b and c."""
    home = tmp_path_factory.mktemp("machine")
    for letter in "abc":
        scripted(home / "models" / letter, letter)
    stores = {"HF_HUB_CACHE": str(home / "hub"), "HF_HUB_OFFLINE": "1", "OLLAMA_MODELS": str(home / "ollama")}
    port = free_port()
    flags = ["--models-dir", home / "models", "--grpc-port", port, "--allowed-origins", "*"]
    with serve_command(*ROOM_FOR_TWO, *flags, env=os.environ | stores) as server, ollama.Client(server.url) as client:
        server.home = home
        server.ollama = client
        server.grpc_address = f"127.0.0.1:{port}"
        yield server


@pytest.fixture
def empty(machine):
    for name in running(machine):
        machine.ollama.generate(name, keep_alive=0)
    assert engines(machine) == []
    return machine


def test_listings_load_nothing(empty):
    assert [model.id for model in empty.client.models.list()][:3] == ["a", "b", "c"]
    assert [model.model for model in empty.ollama.list().models][:3] == ["a:latest", "b:latest", "c:latest"]
    assert "<|assistant|>" in empty.ollama.show("B:latest").template
    assert empty.post("/v2/repository/index", {})[1][0]["reason"] == "unloaded"
    assert empty.post("/worker_get_status", {})[1]["model_names"][:3] == ["a", "b", "c"]
    paths = ["/health", "/v2/health/ready", "/metrics", "/overview?findings", "/v2/models/a", "/v2/models/a/ready"]
    assert [empty.request("GET", path)[0] for path in paths] == [200] * 5 + [400]
    assert main(["doctor", empty.url]) == 0
    assert engines(empty) == []


def test_every_protocol_loads_its_model_within_the_budget(empty):
    message = {"model": "b", "messages": HI, "max_tokens": 5}
    assert empty.client.chat.completions.create(model="", messages=HI).choices[0].message.content == "a"
    assert empty.post("/v1/messages", message)[1]["content"][0]["text"] == "b"
    assert empty.post("/api/chat", {"messages": HI, "stream": False})[1]["message"]["content"] == "a"
    assert empty.post("/v2/models/c/generate", {"text_input": "x"})[1]["text_output"] == "xc"
    assert (running(empty), len(engines(empty))) == (["a", "c"], 2)
    assert empty.post("/worker_generate", {"model": "b", "prompt": "x"})[1]["text"] == "xb"
    assert empty.client.responses.create(model="c", input="hi").output_text == "c"

    metrics = empty.request("GET", "/metrics")[1].decode()
    assert 'headrace:model_loaded{engine="0",model_name="a"} 0.0' in metrics
    assert 'vllm:e2e_request_latency_seconds_count{engine="1",model_name="b"} 2.0' in metrics  # of two engines


def test_keep_alive_sets_when_a_model_goes(empty, capsys):
    assert empty.ollama.generate("a", keep_alive="1h").done_reason == "load"
    (model,) = empty.ollama.ps().models
    assert (model.size, round((model.expires_at - datetime.now(timezone.utc)).total_seconds() / 600)) == (400 << 20, 6)
    assert main(["ps", empty.url]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:5] == ["a", "400", "MiB", "CPU", "8192"]
    with pytest.raises(ollama.ResponseError, match="keep_alive: 'soon' is neither"):
        empty.ollama.chat("a", HI, keep_alive="soon")
    assert empty.ollama.chat("a", HI, keep_alive=0).message.content == "a"
    wait_until(lambda: not engines(empty))


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_tritons_clients_load_and_unload(empty, transport):
    address = empty.grpc_address if transport == "grpc" else f"127.0.0.1:{empty.port}"
    with getattr(tritonclient, transport).InferenceServerClient(address) as client:
        client.load_model("b")
        assert (client.is_model_ready("b"), empty.ollama.ps().models[0].expires_at.year) == (True, 2300)
        with pytest.raises(InferenceServerException, match="takes no parameters"):
            client.load_model("b", config="{}")
        with pytest.raises(InferenceServerException, match="neither a proxy"):
            client.unload_model("b", headers={"x-forwarded-for": "192.0.2.1"})
        client.unload_model("b")
        assert (client.is_model_ready("b"), engines(empty)) == (False, [])


def test_a_model_is_served_once_it_is_there_but_a_path_never_is(empty):
    scripted(empty.home / "models/d", "d")
    scripted(empty.home / "elsewhere", "e")
    assert answer(empty, "d") == "d"
    for path in (str(empty.home / "elsewhere"), "../elsewhere", str(empty.home / "models/d")):
        assert empty.post("/v1/completions", {"model": path, "prompt": "hi"})[0] == 404
        assert empty.post("/api/show", {"model": path})[0] == 404
        assert empty.post("/api/pull", {"model": path})[0] == 400


def test_a_pull_reports_its_progress_and_its_faults(machine):
    with serve_registry() as registry:
        name = registry.publish("m", model=bytes(100_000))
        registry.stall_after = 60_000
        lines = []
        for line in machine.ollama.pull(name, insecure=True, stream=True):
            lines.append(line)
            if line.completed == 60_000:
                registry.go_on.set()
        assert (lines[0].status, lines[-1].status) == ("pulling manifest", "success")
        counts = [line.completed for line in lines if line.total == 100_000]
        assert (60_000 in counts, counts[-1], counts) == (True, 100_000, sorted(counts))
        assert f"{name}:latest" in [model.id for model in machine.client.models.list()]
        for stream in (False, True):
            with pytest.raises(ollama.ResponseError, match="has no model"):
                list(machine.ollama.pull(f"{name}:other", insecure=True, stream=stream))


@pytest.mark.parametrize("path", ["/api/pull", "/v2/repository/models/a/load", "/v2/repository/models/a/unload"])
@pytest.mark.parametrize("header", [{"origin": "https://example.com"}, {"forwarded": "for=192.0.2.1"}])
def test_a_page_or_a_proxy_that_may_generate_may_not_change_the_models(machine, path, header):
    assert machine.request("GET", "/v1/models", headers=header)[0] == 200
    assert machine.request("POST", path, {}, header)[0] == 403


@pytest.mark.parametrize(
    ("tenant", "client", "headers", "may"),
    [
        (SOLE_TENANT, "::1", {b"host": b"[::1]:8000", b"origin": b"http://localhost:3000"}, True),
        (SOLE_TENANT, "192.0.2.1", {b"host": b"localhost"}, False),
        (SOLE_TENANT, "127.0.0.1", {b"host": b"llm.example.com"}, False),
        (SOLE_TENANT, "127.0.0.1", {b"origin": b"null"}, False),
        (Tenant("admin", is_operator=True), "192.0.2.1", {b"x-forwarded-for": b"192.0.2.2"}, True),
        (Tenant("guest"), "127.0.0.1", {}, False),
    ],
)
def test_who_may_change_the_models(tenant, client, headers, may):
    assert (objection_to_change(tenant, client, headers) is None) == may


@pytest.mark.parametrize("path", ["/api/pull", "/v2/repository/models/a/load", "/v2/repository/models/a/unload"])
def test_a_replica_changes_no_model(path):
    with TestClient(create_app(Registry([], replica="one"))) as client:
        assert "cannot go with replicas" in client.post(path, json={}).json()["error"]


def test_named_models_are_the_only_ones_and_fail_alone(tmp_path):
    models = [scripted(tmp_path / letter, letter) for letter in "abc"]
    with serve_command(*(model.folder for model in models), *ROOM_FOR_TWO, "--served-model-name", *"abc") as server:
        assert running(server) == ["a", "b"]
        assert server.post("/api/generate", {"model": "b", "keep_alive": 0})[0] == 200
        assert server.post("/api/pull", {"model": "127.0.0.1:1/library/m"})[0] == 400
        assert (answer(server, "c"), running(server)) == ("c", ["b", "c"])

        models[1].load_with(load_error="not this time")
        min(engines(server), key=lambda engine: engine.create_time()).kill()
        wait_until(lambda: server.request("GET", "/v2/models/b/ready")[0] == 400)
        assert (answer(server, "c"), server.request("GET", "/health")[0]) == ("c", 200)


def test_a_server_of_one_model_starts_without_numpy_in_its_front(script):
    with serve_command(script.folder, "--backend", BACKEND) as server:
        assert (answer(server, ""), server.request("GET", "/api/tags")[0]) == ("ok", 200)
        assert not any("numpy" in region.path for region in psutil.Process(server.process.pid).memory_maps())


def test_sighup_or_a_load_moves_a_name_to_new_weights_and_loses_no_request(tmp_path):
    def ask_until_told():
        answers = []
        while not done.is_set():
            answers.append(answer(server, "chat"))
        return "".join(answers)

    for letter in "abc":
        scripted(tmp_path / letter, letter)
    link = tmp_path / "current"
    link.symlink_to("b")
    config = tmp_path / "flags.yaml"
    config.write_text(f"models: {{chat: {{model: {tmp_path / 'a'}}}}}")
    done = threading.Event()
    with serve_command("chat", "--config", config, "--backend", BACKEND) as server, ThreadPoolExecutor() as pool:
        clients = [pool.submit(ask_until_told) for _ in range(2)]
        try:
            config.write_text(f"models: {{chat: {{model: {link}}}}}")
            server.process.send_signal(signal.SIGHUP)
            wait_until(lambda: answer(server, "chat") == "b")
            link.unlink()
            link.symlink_to("c")
            assert server.request("POST", "/v2/repository/models/chat/load")[0] == 200
            assert answer(server, "chat") == "c"
        finally:
            done.set()
        for answers in (client.result() for client in clients):
            assert (answers[0], list(answers)) == ("a", sorted(answers))
        wait_until(lambda: len(engines(server)) == 1)
