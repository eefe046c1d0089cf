"""A server whose model is still loading, or that starts in odd surroundings."""

import http.client
import json
import os
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from headrace.cli.main import main
from headrace.errors import CheckpointError
from tests.support.backends.scripted import BACKEND, ScriptedBackend
from tests.support.servers.server import HEADRACE, PATIENCE_SECONDS, ROOT, Server, free_port, serve_command, wait_until

HEALTH = ["/health", "/ping", "/llm/health", "/v2/health/live", "/v2/health/ready", "/v2/models/test/ready"]


class GatedBackend(ScriptedBackend):
    """Loads until the test writes a word to a named pipe."""

    def __init__(self, *arguments):
        if Path(os.environ["GATE"]).read_text() == "fail":
            raise CheckpointError("the weights are damaged")
        super().__init__(*arguments)


@contextmanager
def loading(script, gate):
    """Gives the server, and the connection of a request that waits."""
    os.mkfifo(gate)
    server = Server(free_port())
    flags = ["--backend", "tests.server.test_starting:GatedBackend", "--port", str(server.port), "--root-path", "llm"]
    command = [*HEADRACE, "serve", script.folder, *flags]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | {"GATE": str(gate)}) as server.process:
        try:
            wait_until(lambda: is_listening(server))
            with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE_SECONDS)) as early:
                early.request(
                    "POST", "/v1/completions", json.dumps({"prompt": "hi"}), {"content-type": "application/json"}
                )
                assert [server.request("GET", path)[0] for path in HEALTH] == [503] * len(HEALTH)
                yield server, early
        finally:
            server.process.kill()


def is_listening(server):
    try:
        return b"loading" in server.request("GET", "/health")[1]
    except ConnectionError:
        return False


def test_while_the_model_loads_health_is_503_and_other_requests_wait(script, tmp_path):
    with loading(script, tmp_path / "gate") as (server, early):
        (tmp_path / "gate").write_text("go")
        assert json.load(early.getresponse())["choices"][0]["text"] == "ok"
        assert server.request("GET", "/health")[0] == 200


@pytest.mark.parametrize(("ending", "status"), [("fail", 1), ("SIGTERM", 0)])
def test_requests_that_wait_in_vain_get_a_503(script, tmp_path, ending, status):
    with loading(script, tmp_path / "gate") as (server, early):
        if ending == "SIGTERM":
            server.process.terminate()
        else:
            (tmp_path / "gate").write_text(ending)
        assert early.getresponse().status == 503
        assert server.process.wait(PATIENCE_SECONDS) == status


def test_with_stdin_and_stdout_closed_sigterm_is_a_normal_end(script):
    with serve_command(script.folder, "--backend", BACKEND, preexec_fn=lambda: os.closerange(0, 2)) as server:
        assert server.post("/v1/completions", {"prompt": "hi"})[0] == 200
        server.process.terminate()
        assert (server.process.wait(PATIENCE_SECONDS), "Traceback" in server.process.stderr.read()) == (0, False)


def test_windows_is_told_to_use_wsl(monkeypatch, capsys):
    monkeypatch.setattr("sys.platform", "win32")
    assert main(["serve", "--no-such-flag"]) == 1
    assert "use WSL" in capsys.readouterr().err
