"""Health, metadata and statistics through tritonclient, held against what a real Triton answers."""

import json
import subprocess
import sys
from importlib.resources import files

import grpc
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from tritonclient.utils import InferenceServerException

from tests.support.backends.scripted import BACKEND
from tests.support.servers.server import serve_command


@pytest.fixture(params=["http", "grpc"])
def ask(request):
    """Calls a method of tritonclient on a server, and gives the answer as JSON."""

    def call(server, method, *arguments):
        if request.param == "http":
            with triton_http.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
                return getattr(client, method)(*arguments)
        with triton_grpc.InferenceServerClient(server.grpc_address) as client:
            return getattr(client, method)(*arguments, **{"as_json": True} if method.startswith("get_") else {})

    return call


def by_name(tensors, keys):
    return {tensor["name"]: [tensor.get(key) for key in keys] for tensor in tensors}


def test_health(either, ask):
    assert ask(either, "is_server_live")
    assert ask(either, "is_server_ready")
    assert ask(either, "is_model_ready", "test", "1")
    assert not ask(either, "is_model_ready", "test", "2")
    assert not ask(either, "is_model_ready", "other")


def test_metadata_and_config_are_those_of_a_real_triton(server, inside, ask):
    ours, theirs = (ask(each, "get_model_metadata", "test") for each in (server, inside))
    for side in ("inputs", "outputs"):
        assert by_name(ours.pop(side), ["datatype", "shape"]) == by_name(theirs.pop(side), ["datatype", "shape"])
    assert ours == theirs

    ours, theirs = (ask(each, "get_model_config", "test", "1") for each in (server, inside))
    ours, theirs = ours.get("config", ours), theirs.get("config", theirs)
    for side in ("input", "output"):
        keys = ["data_type", "dims", "optional"]
        assert by_name(ours.pop(side), keys) == by_name(theirs.pop(side), keys)
    assert ours == {key: theirs[key] for key in ours}
    assert ours["model_transaction_policy"] == {"decoupled": True}


def test_the_index_and_the_extensions(either, ask):
    index = ask(either, "get_model_repository_index")
    assert {"name": "test", "version": "1", "state": "READY"} in (index if isinstance(index, list) else index["models"])
    assert "statistics" in ask(either, "get_server_metadata")["extensions"]


def test_statistics_count_successes_and_failures(server, script, ask):
    def counts():
        (model,) = ask(server, "get_inference_statistics", "alias")["model_stats"]
        phases = model["inference_stats"]
        return [int(phases[phase].get(key, 0)) for phase in ("success", "fail") for key in ("count", "ns")]

    script.say("ok", step_seconds=0.01)
    before = counts()
    for text in ("a", "b", ""):
        server.post("/v2/models/alias/generate", {"text_input": text})
    successes, nanoseconds, failures, _ = (new - old for new, old in zip(counts(), before, strict=True))
    assert (successes, failures, nanoseconds >= 4 * 10**7) == (2, 1, True)
    assert [model["name"] for model in ask(server, "get_inference_statistics")["model_stats"]] == ["test", "alias"]


@pytest.mark.parametrize(
    ("method", "name", "words"),
    [("get_model_metadata", "other", "'other' does not exist"), ("load_model", "other", "does not exist")],
)
def test_what_cannot_be_answered_says_why(server, ask, method, name, words):
    with pytest.raises(InferenceServerException, match=words):
        ask(server, method, name)


def test_infer_over_http_is_refused(either):
    tensor = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["a"]}
    status, reply = either.post("/v2/models/test/infer", {"inputs": [tensor]})
    assert (status, "decoupled" in reply["error"]) == (501, True)


def test_grpcs_own_health_check_answers_as_triton_does(server, inside):
    for each in (server, inside):
        with grpc.insecure_channel(each.grpc_address) as channel:
            assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"


def test_a_name_may_hold_a_slash_and_grpc_is_loaded_only_on_request(script):
    with serve_command(script.folder, "--backend", BACKEND, "--served-model-name", "owner/model") as server:
        assert server.post("/v2/models/owner/model/versions/1/generate", {"text_input": "a"})[0] == 200
        assert json.loads(server.request("GET", "/v2/models/owner/model")[1])["name"] == "owner/model"
    modules = "import sys, headrace.server.app, headrace.protocols.triton.repository; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", modules], capture_output=True, text=True, check=True).stdout.split()
    assert not {"grpc", "google.protobuf"} & set(loaded)


def test_the_compiled_proto_is_current(tmp_path):
    folder = files("headrace.protocols.triton.rpc")
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={tmp_path / 'new'}"]
    subprocess.run([*protoc, "inference.proto"], cwd=folder, check=True)
    assert (tmp_path / "new").read_bytes() == (folder / "inference.binpb").read_bytes()
