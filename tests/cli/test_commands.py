import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.backends.scripted import BACKEND
from tests.support.servers.server import HEADRACE, REAL_MODEL, ROOT, serve_command


def headrace(*arguments, typed=""):
    command = [*HEADRACE, *map(str, arguments)]
    return subprocess.run(command, input=typed, capture_output=True, text=True, cwd=ROOT, timeout=300)


def test_serve_takes_its_flags_and_says_where_and_how_it_runs(script):
    flags = ["--max-model-len", "1k", "--served-model-name", "a", "b", "--api-key", "none"]
    flags += ["--no-enable-prefix-caching", "--chat-template", "{{ messages[0].content * 20 }}"]
    with serve_command(script.folder, "--backend", BACKEND, *flags) as server:
        assert server.start_line == f"Serving a at {server.url}: scripted; KV cache for 65,536 tokens, context of 1,000"
        assert "--host 0.0.0.0" in server.process.stderr.readline()
        assert server.request("GET", "/v1/models")[0] == 401
        for _ in range(2):
            usage = server.client.chat.completions.create(model="b", messages=[{"role": "user", "content": "hi"}]).usage
            assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens) == (40, 0)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_the_servers_process_does_without_numpy(real_server):
    real_server.client.completions.create(model="test", prompt="hi", max_tokens=1)
    assert "numpy" not in Path(f"/proc/{real_server.process.pid}/maps").read_text()


def test_a_busy_port_is_reported_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = headrace("serve", "/no/such/model", "--port", port)
    assert result.returncode == 1
    assert result.stderr == f"headrace: error: cannot listen on 127.0.0.1 port {port}: Address already in use\n"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--threads", "0"], "threads must be"),
        (["--max-model-len", "9999"], "8192"),
        (["--chat-template", "{% if %}"], "line 1"),
    ],
)
def test_a_wrong_setting_ends_with_one_line(script, flags, words):
    result = headrace("serve", script.folder, "--backend", BACKEND, "--port", "0", *flags)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, line.startswith("headrace: error: "), words in line) == (1, True, True)


def test_chat_keeps_its_history_until_it_is_cleared(script):
    typed = "first\nsecond\nthird\n/clear\nfourth\n"
    result = headrace("chat", script.folder, "--backend", BACKEND, "--max-model-len", "25", typed=typed)
    assert (result.returncode, result.stdout) == (0, "ok\nok\nok\n")
    assert result.stderr.count("maximum context length") == 1


def test_chat_answers_with_a_real_model():
    result = headrace("chat", REAL_MODEL, "--temperature", "0", typed="What is the capital of France?\n")
    assert (result.returncode, "Paris" in result.stdout) == (0, True)
