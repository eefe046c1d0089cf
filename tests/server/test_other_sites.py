"""What needs no key is closed to the pages of other sites."""

import json

import pytest

from headrace.cli.main import main, parse_arguments
from tests.support.backends.scripted import BACKEND
from tests.support.servers.server import serve_command

ELSEWHERE = "https://other.example"
BEARER = {"authorization": "Bearer secret"}


def serve(script, *flags):
    return serve_command(script.folder, "--backend", BACKEND, "--served-model-name", "test", *flags)


def post(server, path="/api/show", **headers):
    """As a page can, without a preflight. Gives the status, and the body's text."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    body = {"model": "test", "prompt": "hi"}
    status, reply = server.request("POST", path, body, {"content-type": "text/plain", **headers})
    return status, reply.decode()


def test_without_keys_a_host_flag_lets_no_page_in(script):
    with serve(script, "--host", "127.0.0.1") as server:
        for origin in (ELSEWHERE, "null", "http://127.0.0.1.other.example", "http://localhost@other.example"):
            status, reply = post(server, origin=origin)
            assert (status, "--allowed-origins" in json.loads(reply)["error"]) == (403, True)
        assert post(server, origin="http://localhost:3000")[0] == post(server)[0] == 200


def test_a_list_of_origins_refuses_the_rest_and_does_not_only_hide_the_reply(script):
    with serve(script, "--allowed-origins", "https://Friend.example/") as server:
        assert post(server, origin="https://friend.example")[0] == 200
        assert post(server, origin=ELSEWHERE)[0] == 403


@pytest.mark.parametrize(("kind", "status"), [("image", 403), ("script", 403), ("iframe", 403), ("document", 200)])
def test_another_site_may_link_to_the_server_but_not_load_it(server, kind, status):
    headers = {"sec-fetch-site": "cross-site", "sec-fetch-dest": kind}
    assert server.request("GET", "/api/tags", headers=headers)[0] == status


@pytest.mark.parametrize("host", ["other.example", "localhost.other.example:80", "127.0.0.1.other.example", "[", "é"])
def test_on_loopback_a_foreign_host_is_refused_with_the_flags_name(server, host):
    status, reply = post(server, "/v1/completions", host=host)
    assert (status, "--allowed-hosts" in json.loads(reply)["error"]["message"]) == (403, True)


@pytest.mark.parametrize("host", ["LocalHost:1", "127.0.0.2", "[::1]:80", "ui.localhost", "host.docker.internal:8000"])
def test_this_machines_names_are_not_foreign(server, host):
    assert post(server, host=host)[0] == 200


def test_a_proxys_name_can_be_admitted(script):
    with serve(script, "--allowed-hosts", '["LLM.example:443", "*.corp.example"]') as server:
        hosts = ["llm.example", "llm.example.:8443", "a.corp.example", "localhost", "other.example", "xcorp.example"]
        assert [post(server, host=host)[0] for host in hosts] == [200, 200, 200, 200, 403, 403]


def test_a_key_admits_any_page_and_host_but_open_routes_are_closed_to_them(script):
    with serve(script, "--host", "127.0.0.1", "--api-key", "secret", "--open-worker-routes") as server:
        assert post(server, origin=ELSEWHERE, host="other.example", **BEARER)[0] == 200
        assert server.request("GET", "/health", headers={"host": "other.example"})[0] == 200
        assert post(server, "/worker_generate")[0] == 200
        assert post(server, "/worker_generate", origin=ELSEWHERE)[0] == 403
        assert post(server, "/worker_generate", host="other.example")[0] == 403


class AllInterfaces:
    def getsockname(self):
        return "0.0.0.0", 8000


def test_a_server_for_other_machines_takes_any_host_but_still_no_page():
    from headrace.cli.serve.flags import read_access
    from headrace.server.browsers import Browsers

    browsers = Browsers(read_access(parse_arguments(["serve", "m", "--host", "0.0.0.0"]), AllInterfaces()))
    scope = {"server": ("127.0.0.1", 8000)}
    assert browsers.objection(scope, {b"host": b"llm.example"}) is None
    assert "--allowed-origins" in browsers.objection(scope, {b"host": b"a.example", b"origin": b"http://a.example"})


@pytest.mark.parametrize("key", ["", " ", "\n"])
@pytest.mark.parametrize("flags", [[], ["--data-parallel-size", "2"]])
def test_an_empty_key_in_the_environment_is_refused(key, flags, monkeypatch, capsys):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setenv("VLLM_API_KEY", key)
    assert main(["serve", "/no/such/model", "--port", "0", *flags]) == 1
    assert "VLLM_API_KEY is empty" in capsys.readouterr().err
