"""How `headrace serve` ends."""

import os
import signal
import subprocess
from contextlib import contextmanager

import openai
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.backends.scripted import BACKEND, ScriptedModel
from tests.support.servers.server import (
    HEADRACE,
    PATIENCE_SECONDS,
    ROOT,
    free_port,
    has_ended,
    serve_command,
    wait_until,
)
from tests.support.servers.triton import Stream

LONG = {"model": "test", "prompt": "hi", "max_tokens": 8000, "stream": True}


@contextmanager
def serving(script, *flags):
    flags = ("--backend", BACKEND, "--served-model-name", "test", *flags)
    with serve_command(script.folder, *flags, start_new_session=True) as server:
        (server.engine,) = psutil.Process(server.process.pid).children()
        yield server


def assert_clean_exit(server):
    assert server.process.wait(PATIENCE_SECONDS) == 0
    assert "Traceback" not in server.process.stderr.read()
    assert not server.engine.is_running()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_process_lets_running_requests_finish(script, signal_number):
    script.say(*["ok"] * 50, step_seconds=0.01)
    with serving(script, "--shutdown-timeout", 1000) as server:
        stream = server.client.completions.create(**LONG)
        server.engine.send_signal(signal_number)
        server.process.send_signal(signal_number)
        assert "".join(chunk.choices[0].text for chunk in stream) == "ok" * 50
        assert_clean_exit(server)


@pytest.mark.parametrize("hurry", [False, True], ids=["time limit", "second Ctrl-C"])
def test_requests_that_outlast_the_drain_get_an_error_and_idle_clients_hold_nothing_up(script, hurry):
    script.say_for_ever()
    port = free_port()
    with serving(script, "--shutdown-timeout", 1000 if hurry else 0.2, "--grpc-port", port) as server:
        stream = server.client.completions.create(**LONG)
        with server.post_without_reading("/v1/completions", LONG) as half_sent, Stream(f"127.0.0.1:{port}") as rpc:
            half_sent.sendall(b"POST /v1/completions HTTP/1.1\r\ncontent-length: 100\r\n\r\n{")
            rpc.send(text_input="hi", stream=True, sampling_parameters={"max_tokens": 8000})
            rpc.next()
            server.process.send_signal(signal.SIGINT)
            if hurry:
                wait_until(lambda: not listens(server))
                server.process.send_signal(signal.SIGINT)
            with pytest.raises(openai.APIError, match="shut down"):
                list(stream)
            with pytest.raises(InferenceServerException, match="shut down"):
                while True:
                    rpc.next()
            assert_clean_exit(server)


def listens(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    return any(each.status == "LISTEN" and each.laddr.port == server.port for each in sockets)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_killed_front_leaves_no_engine_even_in_the_middle_of_a_step(script, frozen):
    script.say(step_seconds=1000)
    with serving(script) as server, server.post_without_reading("/v1/completions", LONG):
        assert server.request("GET", "/health")[0] == 200  # so the request before it has been handed on
        if frozen:
            server.engine.suspend()
            wait_until(lambda: server.engine.status() == psutil.STATUS_STOPPED)
        server.process.kill()
        wait_until(lambda: has_ended(server.engine.pid))


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_a_signal_while_loading_ends_everything_without_a_word(tmp_path, signal_number, status):
    ScriptedModel(tmp_path).load_with(load_seconds=1000)
    command = [*HEADRACE, "serve", tmp_path, "--backend", BACKEND, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, cwd=ROOT, start_new_session=True) as front:
        try:
            wait_until(psutil.Process(front.pid).children)
            (engine,) = psutil.Process(front.pid).children()
            wait_until(lambda: os.getpgid(engine.pid) == engine.pid)
        finally:
            os.killpg(front.pid, signal_number)
        assert (front.stderr.read(), front.wait()) == (b"", status)
    wait_until(lambda: has_ended(engine.pid))
