"""What is settled or refused before any Ray runs."""

import pickle
import subprocess
import sys

import pytest

from headrace.cluster.application import build, read_settings
from headrace.cluster.placement import claim
from headrace.config import EngineConfig
from headrace.errors import ConfigError
from tests.support.servers.server import HEADRACE, free_port


@pytest.mark.parametrize(
    ("settings", "nodes", "expected"),
    [
        ({}, [{"CPU": 8}], ("cpu", 2, 0)),
        ({}, [{"CPU": 8}, {"CPU": 5}, {}], ("cpu", 4, 0)),
        ({}, [{"CPU": 1}], ("cpu", 1, 0)),
        ({"threads": 3}, [{"CPU": 64}], ("cpu", 3, 0)),
        ({}, [{"CPU": 8}, {"CPU": 8, "GPU": 4}], ("cuda", 1, 1)),
        ({"device": "cpu"}, [{"CPU": 6, "GPU": 4}], ("cpu", 2, 0)),
        ({"backend": "cpu"}, [{"CPU": 6, "GPU": 4}], ("cpu", 2, 0)),
        ({"tensor_parallel_size": 4}, [], ("cuda", 1, 4)),
    ],
)
def test_three_replicas_claim_what_their_engines_will_use(settings, nodes, expected):
    share = claim(EngineConfig(model="m", **settings), 3, nodes)
    assert (share.engine.device, share.cpus, share.gpus) == expected
    assert share.gpus or share.engine.threads == share.cpus


def test_the_application_takes_arguments_from_a_file_or_as_text(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    typed = read_settings({"model": "7", "data_parallel_size": 2, "threads": 4, "enable_prefix_caching": False})
    text = read_settings({"model": "7", "data-parallel-size": "2", "threads": "4", "enable-prefix-caching": "false"})
    assert pickle.dumps(typed[1]) == pickle.dumps(text[1]) and typed[0] == text[0]
    settings, access = text
    assert (settings.replicas, settings.engine.threads, settings.names) == (2, 4, ["7"])
    assert access.roster.tenant_of({b"x-api-key": b"sesame"}).is_operator


@pytest.mark.parametrize("key", ["", " "])
def test_the_application_refuses_an_empty_key_in_the_environment(key, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", key)
    with pytest.raises(ConfigError, match="VLLM_API_KEY is empty"):
        build({"model": "m", "threads": 1})


def test_the_application_is_closed_to_other_sites_unless_told():
    _, access = read_settings({"model": "m"})
    assert (access.origins, access.hosts, access.open_metrics) == (None, None, False)
    _, access = read_settings({"model": "m", "allowed_origins": "*", "allowed-hosts": '["a"]', "open_metrics": "true"})
    assert (access.origins, access.hosts, access.open_metrics) == (["*"], ["a"], True)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({}, "`device: cuda`, or `threads: N`"),
        ({"data_parallel_size": 0}, "data_parallel_size"),
        ({"data_parallel_size": "two"}, "data_parallel_size"),
        ({"api_key": ""}, "api_key cannot be empty"),
        ({"api_key": []}, "api_key cannot be empty"),
        ({"api_key": ["a", " "]}, "api_key cannot be empty"),
        ({"api_key": None}, "api_key"),
        ({"chat_template": "template.jinja"}, "text of a Jinja template"),
        ({"thread": 2}, "thread is not a setting"),
        ({"device": "cuda:1"}, "Ray chooses each replica's GPUs"),
    ],
)
def test_the_application_refuses_by_name(args, cause):
    with pytest.raises(ConfigError, match=cause):
        build({"model": "m", **args})


def refusal(command):
    result = subprocess.run([*command, "--port", "0"], capture_output=True, text=True)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-dp", "0"], "data_parallel_size must be"),
        (["-dp", "2", "--grpc-port", "0"], "--grpc-port cannot go with replicas"),
        (["-dp", "2", "--model-repository", "models"], "--model-repository cannot go with replicas"),
        (["--ray-address", "ray://127.0.0.1:10001"], "HOST:PORT"),
    ],
)
def test_the_command_refuses_by_name(flags, cause):
    assert cause in refusal([*HEADRACE, "serve", "m", *flags])


def test_a_cluster_that_is_not_there_is_named():
    address = f"127.0.0.1:{free_port()}"
    assert f"cannot join Ray at {address}" in refusal([*HEADRACE, "serve", "m", "--ray-address", address])


def test_without_the_extra_the_install_command_is_given():
    without_ray = "import sys; sys.modules['ray'] = None; from headrace.cli.main import main; sys.exit(main())"
    assert "pip install '.[ray]'" in refusal([sys.executable, "-c", without_ray, "serve", "m", "-dp", "2"])
