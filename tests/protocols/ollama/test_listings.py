"""What Ollama's clients learn of the model, through the `ollama` package and the `ollama` program."""

import json
import os
import shutil
import subprocess
import threading

import ollama
import pytest

from tests.support.backends.scripted import ScriptedModel
from tests.support.servers.peers import ollama_program
from tests.support.servers.server import REAL_MODEL, serve_command, serve_in_thread, wait_until


def test_liveness_and_a_version_of_three_numbers(server):
    assert server.request("GET", "/") == (200, b"Ollama is running")
    assert server.request("HEAD", "/") == (200, b"")
    assert len(list(map(int, json.loads(server.request("GET", "/api/version")[1])["version"].split(".")))) == 3


def test_capabilities_come_from_the_template(client, capable):
    assert client.show("alias").capabilities == ["completion", "tools"]
    assert capable.ollama.show("test").capabilities == ["completion", "tools", "thinking"]


def test_a_real_model_is_listed_with_its_facts(real_server, real_folder):
    with ollama.Client(real_server.url) as client:
        (listed,), (running,), shown = client.list().models, client.ps().models, client.show("test:latest")
    assert (listed.model, listed.size) == ("test:latest", (real_folder / "model.safetensors").stat().st_size)
    assert (listed.details.family, listed.details.quantization_level) == ("llama", "INT8")
    assert (running.name, running.digest, running.size_vram) == ("test:latest", listed.digest, 0)
    assert running.context_length == shown.modelinfo["llama.context_length"] == 8192
    assert shown.modelinfo["general.parameter_count"] == pytest.approx(listed.size / 2, rel=0.001)
    assert "<|im_start|>" in shown.template


@pytest.mark.parametrize(
    ("method", "arguments"),
    [("push", ["m"]), ("create", ["m"]), ("copy", ["m", "n"]), ("delete", ["m"])],
)
def test_what_would_change_the_store_is_refused_by_name(client, method, arguments):
    with pytest.raises(ollama.ResponseError, match=f"/api/{method} is not supported"):
        getattr(client, method)(*arguments)


def test_the_status_says_that_there_is_no_cloud(server):
    status, body = server.request("GET", "/api/status")
    assert (status, json.loads(body)["cloud"]["disabled"]) == (200, True)


def test_a_model_is_listed_after_its_folder_has_gone(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    with serve_in_thread(ScriptedModel(folder).config()) as server, ollama.Client(server.url) as client:
        wait_until(lambda: not any(thread.name.startswith("model-card") for thread in threading.enumerate()))
        shutil.rmtree(folder)
        assert [model.model for model in client.list().models] == ["test:latest", "alias:latest"]


@pytest.mark.full
@pytest.mark.ollama
def test_the_ollama_program_lists_shows_and_runs_the_model(tmp_path):
    def run(*words):
        variables = os.environ | {"OLLAMA_HOST": server.url, "HOME": str(tmp_path)}
        result = subprocess.run([program, *words], input="", env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return " ".join(f"{result.stdout} {result.stderr}".split())

    program, question = ollama_program(), "What is the capital of France?"
    greedy = ["--override-generation-config", '{"temperature": 0}']
    with serve_command(REAL_MODEL, "--served-model-name", "test", *greedy) as server:
        assert "test:latest" in run("list")
        assert "architecture llama parameters 134.52M context length 8192" in run("show", "test")
        assert "100% CPU 8192 Forever" in run("ps")
        reply = server.client.chat.completions.create(model="test", messages=[{"role": "user", "content": question}])
        shown = run("run", "test", "--verbose", "--nowordwrap", question)
    assert shown.startswith(" ".join(reply.choices[0].message.content.split()))
    assert f"eval count: {reply.usage.completion_tokens} token(s)" in shown
