"""/openapi.json, as a real validator and a client's checks see it."""

import jsonschema
import pytest
from openapi_spec_validator import validate

from tests.support.servers.seeing import CHAT, call
from tests.support.servers.server import serve_in_thread

DECISION = {"input": "Hi", "questions": [{"type": "choice", "instructions": "?", "choices": [{"value": "a"}]}]}


@pytest.fixture
def document(server):
    return call(server, "/openapi.json").json()


def check_body(document, path, body):
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    jsonschema.Draft202012Validator(document | schema).validate(body)


def test_it_is_valid(document):
    validate(document)


@pytest.mark.parametrize(
    ("path", "good", "bad"),
    [
        ("/v1/chat/completions", CHAT | {"stream": True, "top_k": 3}, CHAT | {"temperature": "hot"}),
        ("/v1/completions", {"prompt": [1, 2]}, {"max_tokens": 1}),
        ("/v1/decisions", DECISION, DECISION | {"questions": [{"type": "essay", "instructions": "?"}]}),
        ("/api/chat", CHAT | {"options": {"seed": 1}}, CHAT | {"options": 1}),
        ("/v2/models/{model}/generate", {"text_input": "a", "max_tokens": 1}, {}),
        ("/worker_generate", {"prompt": "a"}, {"prompt": 1}),
    ],
)
def test_bodies_have_the_types_that_the_server_reads(document, path, good, bad):
    check_body(document, path, good)
    with pytest.raises(jsonschema.ValidationError):
        check_body(document, path, bad)


def test_it_lists_what_works_and_every_body_that_is_needed(script, document):
    assert {"/health", "/metrics", "/v1/models/{name}"} <= set(document["paths"])
    with serve_in_thread(script.config()) as server:  # its own, since one of the routes unloads the model
        for path, operations in document["paths"].items():
            if "post" in operations:
                status = call(server, path.replace("{model}", "test"), {}).status_code
                assert status != 501, path
                assert status != 400 or "requestBody" in operations["post"], path
