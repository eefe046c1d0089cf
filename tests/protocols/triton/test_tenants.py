"""A key is a tenant on Triton's routes and RPCs."""

import json

import pytest
import tritonclient.grpc as triton_grpc

from tests.support.servers.server import serve_in_thread
from tests.support.servers.triton import Stream

SECRET = "My locker code is 7294."


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture
def keyed(script):
    with serve_in_thread(script.config(), ["operator", "a", "b"], grpc=True) as server:
        yield server


def ask(server, key):
    with Stream(server.grpc_address, bearer(key)) as stream:
        stream.ask(text_input=SECRET)


def test_what_a_key_sends_over_grpc_is_cached_for_that_key_alone(keyed):
    def cached_tokens(key):
        _, reply = keyed.request("POST", "/v1/completions", {"prompt": SECRET}, bearer(key))
        return json.loads(reply)["usage"]["prompt_tokens_details"]["cached_tokens"]

    ask(keyed, "a")
    assert [cached_tokens(key) for key in ("b", "operator", "a")] == [0, 0, len(SECRET) - 1]


def test_a_tenant_sees_its_own_statistics_and_the_operator_everybodys(keyed):
    def counts(key):
        over_http = json.loads(keyed.request("GET", "/v2/models/test/stats", headers=bearer(key))[1])
        with triton_grpc.InferenceServerClient(keyed.grpc_address) as client:
            over_grpc = client.get_inference_statistics("test", headers=bearer(key))
        return over_http["model_stats"][0]["inference_count"], over_grpc.model_stats[0].inference_count

    ask(keyed, "a")
    ask(keyed, "operator")
    keyed.request("POST", "/v2/models/test/generate", {"text_input": "a"}, bearer("a"))
    assert [counts(key) for key in ("b", "a", "operator")] == [(0, 0), (2, 2), (3, 3)]
