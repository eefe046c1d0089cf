"""Who gets a key."""

import json

import pytest
from aiohttp import web

from headrace.bench.clients.address import base_url, request_headers
from headrace.bench.job import BenchError
from headrace.cli.main import main
from tests.support.servers.mock_server import OK, mock_server

ONCE = "--no-findings --max-concurrency 1 --num-prompts 1"


def seen(mock):
    return [value for headers in mock.headers + mock.get_headers for value in headers.values()]


def redirect(location):
    return web.Response(status=307, headers={"location": location})


@pytest.fixture(autouse=True)
def _key(bench, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "s3cret")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)


def test_the_environments_key_goes_only_to_the_server_that_it_is_for(bench, monkeypatch):
    with mock_server() as owner, mock_server() as other:
        bench(other.url, ONCE)
        monkeypatch.setenv("OPENAI_BASE_URL", f"{owner.url}/v1/")
        bench(owner.url, f"{other.url} {ONCE}")
        main(["doctor", other.url])
    assert len(other.bodies) == 2 and not any("s3cret" in value for value in seen(other))
    assert {headers["authorization"] for headers in owner.headers + owner.get_headers} == {"Bearer s3cret"}


@pytest.mark.parametrize(
    ("url", "is_sent"),
    [
        ("https://api.openai.com/v1", True),
        ("https://API.openai.com:443", True),
        ("https://gateway.example/other/path", True),
        ("api.openai.com", False),  # in the clear
        ("http://gateway.example", False),
        ("https://api.openai.com.example", False),
        ("https://api.openai.com:8443", False),
        ("https://other.example/api.openai.com", False),
    ],
)
def test_an_address_that_only_looks_like_the_owners_gets_no_key(monkeypatch, url, is_sent):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.example/v1")
    assert bool(request_headers(base_url(url), None)) == is_sent


@pytest.mark.parametrize("url", ["http://:s3cret@a.example", "http://a.example?key=s3cret", r"http://a\@b.example"])
def test_an_address_with_a_secret_in_it_is_refused_without_being_shown(url):
    with pytest.raises(BenchError, match="give the key with --api-key") as caught:
        base_url(url)
    assert "s3cret" not in str(caught.value)


def test_no_key_or_header_follows_a_redirect_to_another_server(bench):
    with mock_server() as other:
        pages = {"/metrics": lambda: redirect(f"{other.url}/metrics")}
        with mock_server(lambda _: redirect(f"{other.url}/v1/chat/completions"), pages) as named:
            run = bench(named.url, f"{ONCE} --api-key a --header x-api-key=b")
            assert main(["doctor", named.url, "--api-key", "a"]) == 1
    assert seen(other) == []
    assert f"the server redirects to {other.url}" in run.out


def test_a_redirect_within_the_server_is_followed(bench):
    with mock_server(lambda number: OK if number else redirect("/v1/chat/completions/")) as mock:
        assert bench(mock.url, f"{ONCE} --api-key a").figures["completed"] == 1
    assert [headers["authorization"] for headers in mock.headers] == ["Bearer a"] * 2


def test_each_server_may_have_its_own_key(bench):
    with mock_server() as one, mock_server() as two:
        bench(one.url, f"{two.url} {ONCE} --api-key a b")
    assert (one.headers[0]["authorization"], two.headers[0]["authorization"]) == ("Bearer a", "Bearer b")


def test_a_refusal_says_why_no_key_was_sent_and_never_repeats_one(bench):
    with mock_server(lambda _: web.json_response({"error": "wrong key: hunter2"}, status=401)) as mock:
        assert "give --api-key, since OPENAI_API_KEY goes only to" in bench(mock.url, ONCE).out
        run = bench(mock.url, f"{ONCE} --api-key hunter2")
    assert "HTTP 401: wrong key" in run.out and "hunter2" not in run.out + json.dumps(run.figures)
