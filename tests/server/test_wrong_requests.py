"""A client's mistake spends none of its quota, and is no failure of the server's."""

import pytest

from headrace.tenants import Tenant
from headrace.tenants.roster import Member, Roster, hash_key
from tests.support.servers.server import serve_in_thread

HEADERS = {"authorization": "Bearer key"}
BROKEN_SCHEMA = {"type": "json_schema", "schema": {"$ref": "#/nowhere"}}


@pytest.fixture
def limited(script):
    roster = Roster([Member(Tenant("team", requests_per_minute=1), [hash_key("key")])])
    with serve_in_thread(script.config(), roster=roster) as server:
        yield server


def ask(server, path="/v1/responses", **fields):
    status, _ = server.request("POST", path, {"input": "hi", "max_output_tokens": 1, **fields}, HEADERS)
    return status


def test_only_a_request_that_runs_a_model_counts_against_the_quota(limited):
    assert ask(limited, input=5) == 400
    assert ask(limited, text={"format": BROKEN_SCHEMA}) == 400
    assert ask(limited, previous_response_id="resp_gone") == 404
    assert ask(limited, "/v1/unknown") == 404
    assert ask(limited) == 200
    assert ask(limited) == 429


def test_a_schema_that_does_not_compile_is_no_failed_answer(limited):
    assert ask(limited, text={"format": BROKEN_SCHEMA}) == 400
    assert limited.llm.metrics.totals.finished["error"] == 0
    assert ask(limited) == 200
