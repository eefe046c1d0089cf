"""SIGHUP, sent to every process of a real server."""

import http.client
import json
import os
import queue
import signal
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import grpc
import psutil
import pytest
import tritonclient.grpc as triton_grpc
import trustme
from tritonclient.utils import InferenceServerException

from tests.support.backends.scripted import BACKEND, ScriptedModel
from tests.support.servers.server import HEADRACE, PATIENCE_SECONDS, ROOT, Server, free_port, serve_command, wait_until
from tests.support.servers.triton import Stream
from tests.support.servers.ways import read_events

FIRST = "Sort each of the bank's messages into one of its intents.\n"
SECOND = "Translate whatever follows into French, and say nothing else.\n"


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def write_tenants(path, *keys):
    path.write_text(json.dumps({"version": 1, "tenants": {"steady": {"keys": ["steady"]}, "other": {"keys": keys}}}))


@contextmanager
def reloading(script, *flags):
    """The server's `reload` gives the log's line about each kind of file."""
    with serve_command(script.folder, "--backend", BACKEND, "--served-model-name", "test", *flags) as server:
        lines = queue.SimpleQueue()
        threading.Thread(target=lambda: [lines.put(line) for line in server.process.stderr], daemon=True).start()

        def reload(*kinds):
            front = psutil.Process(server.process.pid)
            for process in (front, *front.children(recursive=True)):
                process.send_signal(signal.SIGHUP)
            said = {}
            while len(said) < len(kinds):
                line = lines.get(timeout=PATIENCE_SECONDS)
                said |= {kind: line for kind in kinds if line.startswith(f"The {kind} ")}
            return said

        server.reload = reload
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    script = ScriptedModel(folder)
    script.say(*"abcdefgh", step_seconds=0.002)
    tenants, pin, port = folder / "tenants.yaml", folder / "pin.txt", free_port()
    write_tenants(tenants)
    pin.write_text(FIRST)
    with reloading(script, "--tenants", tenants, "--pin-prompt", pin, "--grpc-port", port) as server:
        server.tenants, server.pin, server.grpc_address = tenants, pin, f"127.0.0.1:{port}"
        yield server


def status_on(connection, key):
    headers = bearer(key) | {"content-type": "application/json"}
    connection.request("POST", "/v1/completions", json.dumps({"prompt": "hi", "max_tokens": 1}), headers)
    with connection.getresponse() as response:
        response.read()
        return response.status


def test_twenty_reloads_under_load_lose_no_request_and_a_removed_key_stops_working_at_once(server):
    done = threading.Event()

    def keep_asking():
        answers = []
        while not done.is_set():
            reply = server.request("POST", "/v1/completions", {"prompt": "hi", "stream": True}, bearer("steady"))
            answers.append("".join(event["choices"][0]["text"] for event in read_events(*reply)))
        return answers

    with ThreadPoolExecutor() as pool, closing(http.client.HTTPConnection("127.0.0.1", server.port)) as kept_open:
        clients = [pool.submit(keep_asking) for _ in range(4)]
        try:
            for number in range(20):
                write_tenants(server.tenants, f"key-{number}")
                server.pin.write_text(f"{number} {FIRST}")
                assert all("were read again" in line for line in server.reload("tenants", "pins").values())
                assert (status_on(kept_open, f"key-{number - 1}"), status_on(kept_open, f"key-{number}")) == (401, 200)
        finally:
            done.set()
    answers = [answer for client in clients for answer in client.result()]
    assert len(answers) >= 4 and set(answers) == {"abcdefgh"}


def test_a_grpc_stream_takes_no_more_requests_once_its_key_is_removed(server):
    write_tenants(server.tenants, "leaving")
    server.reload("tenants", "pins")
    with Stream(server.grpc_address, bearer("leaving")) as stream:
        assert stream.ask(text_input="hi")
        write_tenants(server.tenants)
        server.reload("tenants", "pins")
        with pytest.raises(InferenceServerException) as raised:
            stream.ask(text_input="hi")
        assert raised.value.status() == str(grpc.StatusCode.UNAUTHENTICATED)


def cached_tokens(server, role, text):
    """With a salt of its own, so that only a pin can serve it."""
    messages = [{"role": role, "content": text}, {"role": "user", "content": "hi"}]
    body = {"messages": messages, "max_tokens": 1, "cache_salt": os.urandom(8).hex()}
    _, reply = server.request("POST", "/v1/chat/completions", body, bearer("steady"))
    return json.loads(reply)["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_new_pin_replaces_the_old_as_a_system_prompt_and_as_the_start_of_a_users_message(server):
    for new, old in ((FIRST, SECOND), (SECOND, FIRST)):
        server.pin.write_text(new)
        server.reload("tenants", "pins")
        wait_until(lambda new=new: cached_tokens(server, "system", new) > 30)
        wait_until(lambda new=new: cached_tokens(server, "user", new + "Where is my card?") > 30)
        assert cached_tokens(server, "system", old) == cached_tokens(server, "user", old + "Where is my card?") == 0


def test_a_wrong_file_leaves_its_old_settings_in_force_and_holds_up_no_other(server):
    write_tenants(server.tenants, "old")
    server.pin.write_text(FIRST)
    server.reload("tenants", "pins")
    server.tenants.write_text("version: 1\ntenants:\n  other: {keys: [new], share: 0}")
    server.pin.write_text("z" * 9000)
    said = server.reload("tenants", "pins")
    assert "stay as they were" in said["tenants"] and "line 3: share must be" in said["tenants"]
    assert "stay as they were" in said["pins"] and "leaves no room" in said["pins"]
    assert [server.request("GET", "/v1/models", headers=bearer(key))[0] for key in ("old", "new")] == [200, 401]
    wait_until(lambda: cached_tokens(server, "system", FIRST) > 30)

    write_tenants(server.tenants)
    server.reload("tenants", "pins")
    assert server.request("GET", "/v1/models", headers=bearer("old"))[0] == 401
    server.pin.write_text(FIRST)


def test_new_connections_to_both_ports_get_a_new_certificate_and_open_ones_go_on(tmp_path):
    def issue(name):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(tmp_path / name)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")

    def connect(name):
        context = ssl.create_default_context(cafile=tmp_path / name)
        return closing(http.client.HTTPSConnection("127.0.0.1", server.port, context=context))

    def check_is_trusted_by(name):
        with connect(name) as connection:
            assert status_on(connection, "") == 200
        with triton_grpc.InferenceServerClient(
            f"127.0.0.1:{port}", ssl=True, root_certificates=tmp_path / name
        ) as client:
            assert client.is_server_ready()

    issue("old")
    port = free_port()
    flags = ["--ssl-certfile", tmp_path / "pem", "--grpc-port", port]
    with reloading(ScriptedModel(tmp_path), *flags) as server, connect("old") as kept_open:
        assert status_on(kept_open, "") == 200
        (tmp_path / "pem").write_text("half a file")
        assert "not a certificate and its key" in server.reload("certificates")["certificates"]
        check_is_trusted_by("old")
        issue("new")
        server.reload("certificates")
        check_is_trusted_by("new")
        assert status_on(kept_open, "") == 200


def test_a_reload_while_the_model_loads_holds_at_once(tmp_path):
    def status_for(key):
        """/metrics is refused to all but an operator before any model is asked."""
        try:
            return server.request("GET", "/metrics", headers=bearer(key))[0]
        except ConnectionError:
            return None

    ScriptedModel(tmp_path).load_with(load_seconds=600)
    tenants = tmp_path / "tenants.yaml"
    write_tenants(tenants, "old")
    server = Server(free_port())
    command = [*HEADRACE, "serve", tmp_path, "--backend", BACKEND, "--tenants", tenants, "--port", str(server.port)]
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True) as process, server.client:
        try:
            wait_until(lambda: status_for("old") == 403)
            write_tenants(tenants, "new")
            os.killpg(process.pid, signal.SIGHUP)
            wait_until(lambda: status_for("old") == 401)
            assert (status_for("new"), process.poll()) == (403, None)
        finally:
            process.terminate()
