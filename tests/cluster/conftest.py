import os
import socket
import tempfile
from pathlib import Path

import pytest

from tests.support.servers.server import ROOT


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tests.support.models.tiny_models import write_tiny_model

    return write_tiny_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=4096)


@pytest.fixture(scope="module")
def ray_home():
    """A folder for all that Ray writes. Any HTTP request to another machine comes to us instead, and is a failure."""
    with (
        tempfile.TemporaryDirectory() as home,  # a short path, as Ray's sockets need
        socket.create_server(("127.0.0.1", 0)) as trap,
        pytest.MonkeyPatch.context() as patch,
    ):
        proxy = f"http://127.0.0.1:{trap.getsockname()[1]}"
        for name, value in {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "127.0.0.1,localhost"}.items():
            patch.setenv(name, value)
            patch.setenv(name.upper(), value)
        patch.setenv("HOME", home)
        patch.setenv("RAY_TMPDIR", home)
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        patch.delenv("RAY_ADDRESS", raising=False)
        yield Path(home)
        trap.setblocking(False)
        try:
            caller, _ = trap.accept()
        except BlockingIOError:
            return
        with caller:
            pytest.fail(f"Ray tried to reach another machine: {caller.recv(200)}")
