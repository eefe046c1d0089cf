"""Quotas, usage and SIGHUP with two replicas."""

import http.client
import json
import os
import signal
import threading

import pytest

from tests.support.backends.scripted import BACKEND, ScriptedModel
from tests.support.servers.replicas import engines, until
from tests.support.servers.server import serve_command

pytestmark = pytest.mark.full

PIN = "Translate whatever follows into French, and say nothing else.\n"


def write_tenants(path, **more):
    tenants = {"ops": {"keys": ["ops"], "operator": True}, "few": {"keys": ["few"], "requests_per_minute": 3}}
    path.write_text(json.dumps({"version": 1, "tenants": tenants | more}))


@pytest.fixture(scope="module")
def server(tmp_path_factory, ray_home):
    folder = tmp_path_factory.mktemp("model")
    script = ScriptedModel(folder)
    write_tenants(folder / "tenants.yaml", old={"keys": ["old"]})
    (folder / "pin.txt").write_text("Sort the messages.")
    flags = ["--backend", BACKEND, "-dp", 2, "--threads", 1]
    flags += ["--tenants", folder / "tenants.yaml", "--pin-prompt", folder / "pin.txt"]
    with serve_command(folder, *flags, start_new_session=True) as server:
        threading.Thread(target=lambda: print(server.process.stderr.read()), daemon=True).start()
        server.script = script
        yield server


def ask(server, key, text):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 2, "cache_salt": os.urandom(8).hex()}
    status, reply = server.request("POST", "/v1/chat/completions", body, {"x-api-key": key})
    return status, json.loads(reply)


def counted(server, name, tenant):
    _, page = server.request("GET", "/metrics", headers={"x-api-key": "ops"})
    start = f"headrace:tenant_{name}_total{{"
    lines = [line for line in page.decode().splitlines() if line.startswith(start) and f'"{tenant}"' in line]
    return sum(float(line.split()[-1]) for line in lines)


def test_a_quota_and_usage_are_those_of_the_whole_server(server):
    server.script.say("a", "b", "c")
    replies = [ask(server, "few", f"{number} hi") for number in range(4)]
    assert [status for status, _ in replies] == [200, 200, 200, 429]
    prompt_tokens = sum(reply["usage"]["prompt_tokens"] for _, reply in replies[:3])
    expected = {"requests": 3, "prompt_tokens": prompt_tokens, "generation_tokens": 6, "refusals": 1, "aborts": 0}
    assert {name: counted(server, name, "few") for name in expected} == expected


def test_a_client_that_leaves_before_its_whole_reply_pays_for_it(server):
    server.script.say_for_ever()
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    headers = {"x-api-key": "old", "content-type": "application/json"}
    connection.request("POST", "/v1/completions", json.dumps({"prompt": "hi", "max_tokens": 8000}), headers)
    until(lambda: counted(server, "generation_tokens", "old") > 0)
    connection.close()
    until(lambda: counted(server, "aborts", "old") == 1)


def test_sighup_to_the_whole_group_changes_keys_and_every_replicas_pins_and_ends_no_engine(server):
    def is_pinned():
        _, reply = ask(server, "new", PIN + "Hello")
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 30

    before = {engine.pid for engine in engines(server.process.pid)}
    write_tenants(server.script.folder / "tenants.yaml", new={"keys": ["new"]})
    (server.script.folder / "pin.txt").write_text(PIN)
    os.killpg(server.process.pid, signal.SIGHUP)
    until(lambda: ask(server, "old", "hi")[0] == 401)
    until(lambda: all(is_pinned() for _ in range(4)))  # new prompts go to the replicas in turn
    assert len(before) == 2 and {engine.pid for engine in engines(server.process.pid)} == before
