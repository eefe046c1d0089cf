"""What Ollama's clients learn of the model, through the `ollama` package and the `ollama` program."""

import json
import os
import shutil
import subprocess

import ollama
import pytest

from headrace.config import EngineConfig
from tests.support.servers.peers import ollama_program
from tests.support.servers.server import REAL_MODEL, serve_command, serve_in_thread


def test_liveness_and_a_version_of_three_numbers(server):
    assert server.request("GET", "/") == (200, b"Ollama is running")
    assert server.request("HEAD", "/") == (200, b"")
    assert len(list(map(int, json.loads(server.request("GET", "/api/version")[1])["version"].split(".")))) == 3


def test_capabilities_come_from_the_template(client, capable):
    assert client.show("alias").capabilities == ["completion"]
    assert capable.ollama.show("test").capabilities == ["completion", "tools", "thinking"]


def test_a_real_model_is_listed_with_its_facts(real_server, real_folder):
    with ollama.Client(real_server.url) as client:
        (listed,), (running,), shown = client.list().models, client.ps().models, client.show("test:latest")
    assert (listed.model, listed.size) == ("test:latest", (real_folder / "model.safetensors").stat().st_size)
    assert (listed.details.family, listed.details.quantization_level) == ("llama", "BF16")
    assert (running.name, running.digest, running.size_vram) == ("test:latest", listed.digest, 0)
    assert running.context_length == shown.modelinfo["llama.context_length"] == 8192
    assert shown.modelinfo["general.parameter_count"] == pytest.approx(listed.size / 2, rel=0.001)
    assert "<|im_start|>" in shown.template


@pytest.mark.parametrize(
    ("method", "arguments"),
    [("pull", ["m"]), ("push", ["m"]), ("create", ["m"]), ("copy", ["m", "n"]), ("delete", ["m"]), ("embed", ["m"])],
)
def test_what_would_change_the_store_is_refused_by_name(client, method, arguments):
    with pytest.raises(ollama.ResponseError, match=f"/api/{method} is not supported"):
        getattr(client, method)(*arguments)


def test_a_model_from_ollamas_store_keeps_its_system_prompt_and_parameters(tmp_path, monkeypatch, submitted):
    from tests.support.models.gguf_models import write_gguf
    from tests.support.models.tiny_models import tiny_model

    model = tiny_model()
    blobs = {kind: tmp_path / "blobs" / f"sha256-{n:064}" for n, kind in enumerate(["model", "system", "params"])}
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": path.name.replace("-", ":")}
        for kind, path in blobs.items()
    ]
    (tmp_path / "blobs").mkdir()
    (tmp_path / "manifests/host/library/pirate").mkdir(parents=True)
    (tmp_path / "manifests/host/library/pirate/latest").write_text(json.dumps({"layers": layers}))
    write_gguf(blobs["model"], model, metadata={"general.file_type": 0})
    blobs["system"].write_text("Say arr.")
    blobs["params"].write_text(json.dumps({"temperature": 0.25, "top_k": 3, "stop": ["a", "b"], "num_predict": 1}))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))

    with serve_in_thread(EngineConfig(model="pirate")) as server, ollama.Client(server.url) as client:
        client.generate("test", "hi", options={"top_k": 5})
        client.chat("test", [{"role": "user", "content": "hi"}])
        client.chat("test", [{"role": "system", "content": "No."}, {"role": "user", "content": "hi"}])
        prompts = [server.llm.get_tokenizer().decode(message.prompt) for message in submitted]
        shown = client.show("test")
    assert ["Say arr." in prompt for prompt in prompts] == [True, True, False]
    assert (submitted[0].params.temperature, submitted[0].params.top_k, submitted[1].params.top_k) == (0.25, 5, 3)
    assert shown.parameters.splitlines()[1:4] == ["top_k 3", 'stop "a"', 'stop "b"']
    assert (shown.details.format, shown.details.quantization_level) == ("gguf", "F32")
    assert shown.modelinfo["general.parameter_count"] == model.num_parameters()


@pytest.mark.skipif(not (shutil.which("ollama") or shutil.which("micromamba")), reason="needs ollama or micromamba")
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
        assert "architecture llama parameters 134.48M context length 8192" in run("show", "test")
        assert "100% CPU 8192 Forever" in run("ps")
        reply = server.client.chat.completions.create(model="test", messages=[{"role": "user", "content": question}])
        shown = run("run", "test", "--verbose", "--nowordwrap", question)
    assert shown.startswith(" ".join(reply.choices[0].message.content.split()))
    assert f"eval count: {reply.usage.completion_tokens} token(s)" in shown
