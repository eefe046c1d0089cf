"""Keys, CORS, TLS and the root path."""

import http.client
import ssl

import grpc
import pytest
import tritonclient.grpc as triton_grpc
import trustme
from tritonclient.utils import InferenceServerException

from headrace.cli.main import main
from headrace.protocols.triton.rpc.messages import SERVICE
from tests.support.backends.scripted import BACKEND
from tests.support.servers.server import free_port, serve_command, serve_in_thread
from tests.support.servers.triton import Stream, text_of

OPEN = ["/health", "/v2/health/live", "/v2/health/ready", "/v2/models/test/ready"]
WORKER = ["/worker_generate", "/worker_generate_stream", "/worker_get_status", "/count_token", "/model_details"]
GUARDED = {
    "GET": ["/", "/api/tags", "/diagnostics", "/metrics", "/v2", "/v2/models/test", "/v2/models/test/stats"],
    "POST": ["/api/chat", "/api/show", "/v2/models/test/generate", "/v2/models/ready/generate", "/v2/repository/index"],
}
BEARER = {"authorization": "Bearer secret"}
ELSEWHERE = "https://pages.example"


def serve(script, *flags):
    return serve_command(script.folder, "--backend", BACKEND, "--served-model-name", "test", *flags)


def from_page(server, origin, **asks):
    """The status, and the CORS headers without their common start. With `asks`, of a preflight."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    headers = {f"access-control-request-{name}": value for name, value in asks.items()}
    connection.request("OPTIONS" if asks else "GET", "/v1/models", headers={"origin": origin, **headers})
    response = connection.getresponse()
    connection.close()
    start = "access-control-allow-"
    return response.status, {k.removeprefix(start): v for k, v in response.getheaders() if k.startswith(start)}


def test_a_key_guards_every_route_and_rpc_but_health(script):
    with serve_in_thread(script.config(), ["secret"], grpc=True) as server:
        assert [server.request("GET", path)[0] for path in OPEN] == [200] * len(OPEN)
        for method, paths in [*GUARDED.items(), ("POST", WORKER)]:
            for path in paths:
                assert server.request(method, path)[0] == 401, path
                assert server.request(method, path, headers=BEARER)[0] != 401, path

        with grpc.insecure_channel(server.grpc_address) as channel:
            calls = {rpc: channel.stream_stream(f"/{SERVICE.full_name}/{rpc}") for rpc in SERVICE.methods_by_name}
            wrong = [("authorization", "Bearer secre")]
            codes = {rpc: call(iter([b""]), metadata=wrong) for rpc, call in calls.items()}
            let_in = {rpc for rpc, call in codes.items() if not refused(call)}
        assert let_in == {"ServerLive", "ServerReady", "ModelReady"}
        with Stream(server.grpc_address, BEARER) as stream:
            assert text_of(stream.ask(text_input="a")) == "aok"


def refused(call):
    try:
        list(call)
    except grpc.RpcError as error:
        return error.code() == grpc.StatusCode.UNAUTHENTICATED
    return False


def test_the_workers_routes_open_on_request_and_vllms_variable_is_a_key(script, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    with serve(script, "--open-worker-routes") as server:
        assert [server.request("POST", path)[0] for path in WORKER] == [200] * len(WORKER)
        assert [server.request("GET", "/v2", headers=headers)[0] for headers in ({}, BEARER)] == [401, 200]


def test_without_keys_only_this_machines_pages_may_call(server):
    assert from_page(server, "http://localhost:3000") == (200, {"origin": "http://localhost:3000"})
    for origin in (ELSEWHERE, "http://localhost.pages.example", "null"):
        assert from_page(server, origin) == (403, {})


def test_with_keys_every_page_may_call_and_a_refusal_is_readable(script):
    with serve(script, "--host", "127.0.0.1", "--api-key", "secret") as server:
        status, allowed = from_page(server, ELSEWHERE, method="POST", headers="authorization")
        assert (status, allowed["origin"], allowed["headers"]) == (200, "*", "authorization")
        assert from_page(server, ELSEWHERE) == (401, {"origin": "*"})


def test_cors_flags_and_a_root_path(script):
    flags = ["--allowed-origins", f'["{ELSEWHERE}"]', "--allowed-methods", "GET", "--allowed-headers", "[]"]
    with serve(script, *flags, "--allow-credentials", "--root-path", "llm/", "--api-key", "secret") as server:
        assert from_page(server, ELSEWHERE)[1] == {"origin": ELSEWHERE, "credentials": "true"}
        assert "origin" not in from_page(server, "https://other.example")[1]
        asks = [{"method": "GET"}, {"method": "POST"}, {"method": "GET", "headers": "x-own"}]
        assert [from_page(server, ELSEWHERE, **ask)[0] for ask in asks] == [200, 400, 400]
        for root in ("", "/llm"):
            assert [server.request("GET", root + path)[0] for path in ("/health", "/v2")] == [200, 401]
            assert server.request("POST", f"{root}/v2/models/test/generate", {"text_input": "a"}, BEARER)[0] == 200


@pytest.fixture
def pems(tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "ca")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert")
    certificate.private_key_pem.write_to_path(tmp_path / "key")
    return {name: str(tmp_path / name) for name in ("ca", "cert", "key")}


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_covers_both_ports_and_can_ask_for_the_clients_certificate(script, pems, mutual):
    port = free_port()
    flags = ["--ssl-certfile", pems["cert"], "--ssl-keyfile", pems["key"], "--grpc-port", port]
    with serve(script, *flags, *["--ssl-ca-certs", pems["ca"], "--ssl-cert-reqs", "2"] * mutual) as server:

        def over_https(identified):
            context = ssl.create_default_context(cafile=pems["ca"])
            if identified:
                context.load_cert_chain(pems["cert"], pems["key"])
            connection = http.client.HTTPSConnection("127.0.0.1", server.port, context=context)
            try:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
            except OSError:
                return False
            finally:
                connection.close()

        def over_grpc(**options):
            with triton_grpc.InferenceServerClient(f"127.0.0.1:{port}", **options) as client:
                try:
                    return client.is_server_ready()
                except InferenceServerException:
                    return False

        secure = {"ssl": True, "root_certificates": pems["ca"]}
        assert "at https://" in server.start_line
        assert (over_https(identified=True), over_https(identified=False)) == (True, not mutual)
        assert over_grpc(**secure, private_key=pems["key"], certificate_chain=pems["cert"])
        assert (over_grpc(**secure), over_grpc()) == (not mutual, False)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--api-key k --controller-address http://127.0.0.1:1", "add --open-worker-routes"),
        ("--ssl-keyfile {key}", "--ssl-keyfile needs --ssl-certfile"),
        ("--ssl-certfile {cert}x", "certx: No such file"),
        ("--ssl-certfile {ca} --ssl-keyfile {key}", "not a certificate and its key"),
        ("--ssl-certfile {cert} --ssl-keyfile {key} --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        ("--ssl-certfile {cert} --ssl-keyfile {key} --ssl-ca-certs {key}", "holds no certificate"),
        ("--ssl-certfile {cert} --ssl-keyfile {key} --ssl-ciphers none", "selects no cipher"),
        ("--model-repository {ca}", "not both"),
        ("--grpc-port 70000", "cannot listen on 127.0.0.1 port 70000"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_the_model_is_looked_for(pems, flags, words, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["serve", "/no/such/model", "--port", "0", *flags.format(**pems).split()]) == 1
    assert words in capsys.readouterr().err
