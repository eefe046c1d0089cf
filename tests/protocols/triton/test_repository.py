"""`headrace serve --model-repository`"""

import json

import psutil
import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from headrace.errors import ConfigError, HeadraceError
from headrace.protocols.triton.repository import read_repository
from tests.support.backends.scripted import BACKEND, ScriptedModel
from tests.support.servers.server import serve_command
from tests.support.servers.triton import CONFIG, add_model

ELABORATE = """
# backend: "python"
name: 'say "#1"'; backend: "vl" 'lm'  # a comment with a " in it
max_batch_size: 0,
output  # [a comment
[ { name: "a[0]" reshape { shape: [ ] } } ]
input [ { name: "text_input" data_type: TYPE_STRING dims: [ -1, 2 ] }, < name: "stream", optional: true > ]
parameters: { key: "backend" value: { string_value: "a \\" }" } }
version_policy: { specific: { versions: [1, 3] versions: 10 } }
"""


def versions(repository):
    return [model.version for model in read_repository(repository)]


def test_a_config_reads_as_it_does_with_tritons_whole_schema(tmp_path):
    for version in (1, 2, 3, 10):
        add_model(tmp_path, "m", {"model": "x"}, version=version)
    theirs = text_format.Parse(ELABORATE, ModelConfig())
    in_short = text_format.MessageToString(theirs, as_one_line=True, use_short_repeated_primitives=True)
    for text in (ELABORATE, text_format.MessageToString(theirs), in_short, ELABORATE + "of_next_year [ { a [ {} ] } ]"):
        (tmp_path / "m/config.pbtxt").write_text(text)
        assert versions(tmp_path) == ["10", "3", "1"]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("", ["10"]),
        ("version_policy { latest { num_versions: 2 } }", ["10", "3"]),
        ("version_policy: { all: {} }", ["10", "3", "1"]),
        ("version_policy { specific { versions: [1, 3] } }", ["3", "1"]),
    ],
)
def test_the_version_policy_chooses_the_versions(tmp_path, policy, expected):
    for version in (1, 3, 10):
        add_model(tmp_path, "m", {"model": "x"}, CONFIG + policy, version)
    assert versions(tmp_path) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(tmp_path, encoding):
    add_model(tmp_path, "m", {"model": "x", "enable_prefix_caching": "False"})
    for file in (tmp_path / "m/config.pbtxt", tmp_path / "m/1/model.json"):
        file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    assert read_repository(tmp_path)[0].engine_args == {"model": "x", "enable_prefix_caching": False}


@pytest.mark.parametrize(
    ("file", "text", "words"),
    [
        ("config.pbtxt", 'backend: "vllm"\ninput [ {\n', "not valid: 3:1 .* Expected identifier"),
        ("config.pbtxt", '\nbackend = "vllm"', 'not valid: 2:9 .* Expected ":"'),
        ("config.pbtxt", "backend: “vllm”", "not valid: 1:10 .* Expected string"),
        pytest.param("config.pbtxt", CONFIG + "a {" * 5000, "config.pbtxt is nested too deeply", id="deep"),
        ("config.pbtxt", 'backend: "onnxruntime"', "holds no MODEL/config.pbtxt"),
        ("config.pbtxt", CONFIG + "version_policy: 1", 'not valid: 3:17 .* Expected "{"'),
        ("config.pbtxt", CONFIG + "version_policy { specific { versions: 2 } }", "2/model.json is missing"),
        ("1/model.json", '{"model": "x",}', "model.json is not valid JSON"),
        ("1/model.json", "{}", 'model.json has no "model"'),
    ],
)
def test_a_repository_that_cannot_serve_says_why(tmp_path, file, text, words):
    add_model(tmp_path, "m", {"model": "x"})
    (tmp_path / "m" / file).write_text(text)
    with pytest.raises(HeadraceError, match=words):
        read_repository(tmp_path)


def test_kind_gpu_pins_one_gpu_and_cannot_go_with_several(tmp_path):
    config = 'backend: "vllm" instance_group [{ kind: KIND_GPU gpus: [2, 3] }]'
    add_model(tmp_path, "a", {"model": "x"}, config)
    assert read_repository(tmp_path)[0].engine_args == {"model": "x", "device": "cuda:2"}
    add_model(tmp_path, "b", {"model": "x", "tensor_parallel_size": 2}, config)
    with pytest.raises(ConfigError, match="must say KIND_MODEL"):
        read_repository(tmp_path)


def test_a_missing_repository_is_named(tmp_path):
    with pytest.raises(ConfigError, match="nowhere: No such file"):
        read_repository(tmp_path / "nowhere")


def test_every_vllm_model_is_served_and_twins_share_an_engine(script, tmp_path):
    (tmp_path / "other").mkdir()
    other = ScriptedModel(tmp_path / "other")
    other.say("yes")
    repository, tuning = tmp_path / "models", {"gpu_memory_utilization": 0.5, "enforce_eager": "true"}
    add_model(repository, "a", {"model": str(script.folder), **tuning})
    add_model(repository, "b", {"model": str(other.folder), "max_model_len": 100})
    add_model(repository, "c", {**tuning, "model": str(script.folder)})
    add_model(repository, "resnet", {}, 'backend: "onnxruntime"')
    with serve_command("--model-repository", repository, "--backend", BACKEND) as server:
        answers = [server.post(f"/v2/models/{name}/generate", {"text_input": name})[1] for name in "abc"]
        assert [answer["text_output"] for answer in answers] == ["aok", "byes", "cok"]
        assert "100 tokens" in server.post("/v2/models/b/generate", {"text_input": "a" * 100})[1]["error"]
        assert [model["name"] for model in json.loads(server.request("POST", "/v2/repository/index")[1])] == [*"abc"]
        assert [model.id for model in server.client.models.list()] == ["a", "b", "c"]
        assert len(psutil.Process(server.process.pid).children()) == 2
        assert ("Leaving out" in server.said, "enforce_eager" in server.said) == (True, True)
