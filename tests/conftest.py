import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.backends.scripted import ScriptedModel

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores Ctrl-C, and so would our children

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

# A GPU machine may lack the clients, Ray and the C++ kernels. So fixtures import late, and `-m gpu` reads only these.
GPU_TESTS = [Path(__file__).parent / "backends" / name for name in ("torch", "test_contract.py")]


def pytest_ignore_collect(collection_path, config):
    if config.option.markexpr != "gpu":
        return None
    is_wanted = any(path.is_relative_to(collection_path) or collection_path.is_relative_to(path) for path in GPU_TESTS)
    return None if is_wanted else True


@pytest.fixture(scope="session")
def _shared_script(tmp_path_factory):
    return ScriptedModel(tmp_path_factory.mktemp("scripted"))


@pytest.fixture
def script(_shared_script):
    """The model behind `server`. It says "ok" until the test tells it otherwise."""
    _shared_script.say("ok")
    return _shared_script


@pytest.fixture(scope="session")
def _shared_server(_shared_script):
    from tests.support.servers.server import serve_in_thread

    with serve_in_thread(_shared_script.config(), grpc=True) as server:
        yield server


@pytest.fixture
def server(_shared_server, script):
    return _shared_server


@pytest.fixture(scope="session")
def real_server():
    """`headrace serve` on the real model, which it serves as "test"."""
    from tests.support.servers.server import REAL_MODEL, free_port, serve_command

    port = free_port()
    with serve_command(REAL_MODEL, "--served-model-name", "test", "--grpc-port", port) as server:
        server.grpc_address = f"127.0.0.1:{port}"
        server.request("GET", "/health")  # answered once gRPC is up too
        yield server


@pytest.fixture(scope="session")
def real_folder():
    from headrace.checkpoints.locate import locate
    from tests.support.servers.server import REAL_MODEL

    return locate(REAL_MODEL)


@pytest.fixture(scope="session")
def adapted(tmp_path_factory):
    """Gives the tiny model of a family with one of its adapters, each made once. Tests must not change them."""
    from tests.support.models.adapters import adapted_families

    return adapted_families(tmp_path_factory.mktemp)


@pytest.fixture
def submitted(monkeypatch):
    """What reaches the engines of this process: each request's `Add` message."""
    from headrace.delivery.dispatcher import Dispatcher

    messages, add = [], Dispatcher.add

    def recording(self, message, *others, **named):
        messages.append(message)
        return add(self, message, *others, **named)

    monkeypatch.setattr(Dispatcher, "add", recording)
    return messages
