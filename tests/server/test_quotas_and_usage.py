"""What a tenant may use, and what it is counted as having used, on every protocol."""

import http.client
import json
from contextlib import ExitStack
from copy import deepcopy
from itertools import count

import grpc
import openai
import pytest
from tritonclient.utils import InferenceServerException

from headrace.tenants import Tenant, Terms
from headrace.tenants.roster import Member, Roster, hash_key
from headrace.tenants.usage import Usage
from tests.support.backends.scripted import ScriptedModel
from tests.support.servers.server import is_idle, serve_in_thread, wait_until
from tests.support.servers.triton import Stream
from tests.support.servers.ways import on, read_events

NUMBERS = count()


@pytest.fixture(scope="module")
def _served(tmp_path_factory):
    script = ScriptedModel(tmp_path_factory.mktemp("model"))
    with serve_in_thread(script.config(), grpc=True, roster=Roster([Member(Tenant("nobody"), [])])) as server:
        server.script = script
        yield server


class Team:
    """A new tenant, whose key is its name."""

    def __init__(self, server, **fields):
        self.server = server
        self.tenant = Tenant(f"team-{next(NUMBERS)}", **fields)
        self.headers = {"authorization": f"Bearer {self.tenant.name}"}
        server.roster.replace([Member(self.tenant, [hash_key(self.tenant.name)])])

    @property
    def usage(self):
        return deepcopy(self.server.roster.usage_seen_by(self.tenant)[self.tenant.name])

    def send(self, path, body):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=30)
        connection.request("POST", path, json.dumps(body), self.headers | {"content-type": "application/json"})
        return connection

    def post(self, path, body):
        connection = self.send(path, body)
        try:
            response = connection.getresponse()
            return response.status, response.read(), response.headers
        finally:
            connection.close()


@pytest.fixture
def server(_served):
    _served.script.say("a", "b", "c")
    yield _served
    wait_until(lambda: is_idle(_served.llm))


@on("openai", "ollama", "http", "fastchat")
@pytest.mark.parametrize("unit", ["requests", "tokens"])
def test_past_a_quota_each_protocol_refuses_in_its_own_form(server, way, unit):
    team = Team(server, **{f"{unit}_per_minute": 1})
    status, _, headers = team.post(*way.request())
    assert (status, headers[f"x-ratelimit-limit-{unit}"]) == (200, "1")
    status, body, headers = team.post(*way.request())
    assert int(headers["retry-after"]) > 30 and headers[f"x-ratelimit-remaining-{unit}"] == "0"
    assert f"{unit}_per_minute".encode() in body
    if way.route == "fastchat":
        assert (status, body.endswith(b"\0"), json.loads(body.rstrip(b"\0"))["error_code"]) == (200, way.stream, 42901)
    else:
        assert status == 429
        assert isinstance(json.loads(body)["error"], dict if way.route.startswith("openai") else str)
    assert (team.usage.requests, team.usage.refusals) == (1, {f"{unit}_per_minute": 1})
    assert team.post("/tokenize", {"prompt": "free"})[0] == 200


def test_openais_client_sees_a_rate_limit(server):
    client = server.client.with_options(api_key=Team(server, requests_per_minute=1).tenant.name)
    client.completions.create(model="test", prompt="hi")
    with pytest.raises(openai.RateLimitError, match="1 requests a minute") as raised:
        client.completions.create(model="test", prompt="hi")
    assert raised.value.type == "RateLimitError"


def test_each_request_of_a_grpc_stream_counts_against_the_quota_that_http_has_too(server):
    team = Team(server, requests_per_minute=2)
    assert team.post("/v1/completions", {"prompt": "hi"})[0] == 200
    with Stream(server.grpc_address, team.headers) as stream:
        stream.ask(text_input="hi")
        with pytest.raises(InferenceServerException, match=r"requests_per_minute\); try again in \d+s"):
            stream.ask(text_input="hi")
    with Stream(server.grpc_address, team.headers | {"triton_grpc_error": "true"}) as stream:
        with pytest.raises(InferenceServerException) as raised:
            stream.ask(text_input="hi")
        assert raised.value.status() == str(grpc.StatusCode.RESOURCE_EXHAUSTED)
    assert team.usage == Usage(2, 4, 1, 8, refusals={"requests_per_minute": 2})


def test_past_its_caps_a_tenant_waits_and_then_gets_a_429_before_any_byte_of_a_stream(server):
    server.script.say_for_ever()
    team = Team(server, terms=Terms(max_running=2, max_waiting=3))
    body = {"prompt": "hi", "stream": True, "max_tokens": 8000}
    with ExitStack() as open_streams:
        statuses = []
        for _ in range(7):
            connection = team.send("/v1/completions", body)
            open_streams.callback(connection.close)
            response = open_streams.enter_context(connection.getresponse())
            statuses.append(response.status)
        assert statuses == [200] * 5 + [429] * 2
        assert response.headers["retry-after"] and b"max_waiting" in response.read()
        wait_until(lambda: (server.llm.stats.running, server.llm.stats.waiting) == (2, 3))
    wait_until(lambda: team.usage.aborts == 5)
    assert team.usage.refusals == {"max_waiting": 2}


def test_a_tenant_asks_only_for_its_priorities_and_none_means_the_nearest(server, submitted):
    team = Team(server, priorities=(5, 10))
    for priority in (0, 5, 10):
        assert team.post("/v1/completions", {"prompt": "hi", "priority": priority})[0] == 200
    assert [request.priority for request in submitted] == [5, 5, 10]
    for priority in (-1000, 4, 11):
        status, body, _ = team.post("/v1/completions", {"prompt": "hi", "priority": priority})
        assert (status, b"from 5 to 10" in body) == (400, True)


def told(event):
    """Tokens in and out, under any protocol's names."""
    figures = event.get("usage") or event
    names = [
        ("prompt_tokens", "completion_tokens"),
        ("input_tokens", "output_tokens"),
        ("prompt_eval_count", "eval_count"),
    ]
    return next(
        (figures[tokens_in], figures.get(tokens_out, 0)) for tokens_in, tokens_out in names if tokens_in in figures
    )


@on("openai", "ollama", "fastchat")
@pytest.mark.parametrize("sampling", [{}, {"max_tokens": 2}, {"stop": ["b"]}])
def test_usage_is_what_the_client_was_told(server, way, sampling):
    team = Team(server)
    status, body, _ = team.post(*way.request("some words", **sampling))
    usage = team.usage
    assert told(read_events(status, body)[-1]) == (usage.input_tokens, usage.output_tokens)
    assert (usage.requests, usage.aborts) == (1, 0)


CHOICES = [{"value": value} for value in ("red one", "red two", "red too", "blue")]
QUESTIONS = [
    {"type": "choice", "instructions": "Which?", "choices": CHOICES},
    {"type": "predicate", "instructions": "Is it?"},
]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": ["one prompt", "another", "one prompt"], "n": 3}),
        ("/v1/completions", {"prompt": "only scored", "max_tokens": 0, "echo": True, "logprobs": 1}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "hi"}], "n": 4}),
        ("/v1/decisions", {"input": "a text", "questions": QUESTIONS}),
    ],
)
def test_choices_batches_and_decisions_are_one_request_with_the_tokens_of_their_reply(server, path, body):
    team = Team(server)
    expected = Usage()
    for _ in range(2):
        reply = json.loads(team.post(path, body)[1])
        details = reply["usage"].get("prompt_tokens_details") or reply["usage"]["input_tokens_details"]
        tokens_in, tokens_out = told(reply)
        expected.requests += 1
        expected.input_tokens += tokens_in
        expected.cached_tokens += details["cached_tokens"]
        expected.output_tokens += tokens_out
    assert team.usage == expected


def test_responses_and_anthropics_messages_have_usage_and_quotas_too(server):
    team = Team(server, requests_per_minute=3)
    message = {"model": "test", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 20}
    response = {"model": "test", "input": "hi"}
    first, *others = (
        json.loads(team.post(path, body)[1])["usage"]
        for path, body in [("/v1/responses", response), ("/v1/messages", message), ("/v1/messages", message)]
    )
    cached = sum(usage["cache_read_input_tokens"] for usage in others)  # Anthropic's input tokens leave these out
    tokens_in = cached + sum(usage["input_tokens"] for usage in (first, *others))
    assert team.usage == Usage(3, tokens_in, cached, sum(usage["output_tokens"] for usage in (first, *others)))
    status, body, _ = team.post("/v1/messages", message)
    assert (status, json.loads(body)["error"]["type"]) == (429, "rate_limit_error")
    assert team.post("/v1/responses", response)[0] == 429
    assert team.post("/v1/messages/count_tokens", message)[0] == 200


def test_a_client_that_leaves_pays_for_what_was_made_until_then(server):
    server.script.say_for_ever()
    team = Team(server)
    before = server.llm.metrics.totals.generation_tokens
    connection = team.send("/v1/completions", {"prompt": "hi", "max_tokens": 8000, "n": 2})
    wait_until(lambda: team.usage.output_tokens > 4)
    connection.close()
    wait_until(lambda: is_idle(server.llm))
    assert team.usage == Usage(1, 2, 0, server.llm.metrics.totals.generation_tokens - before, aborts=1)


def test_only_an_operator_sees_the_usage_of_others():
    operator, guest = Tenant("ops", is_operator=True), Tenant("guest")
    roster = Roster([Member(operator, []), Member(guest, [])])
    assert (list(roster.usage_seen_by(operator)), list(roster.usage_seen_by(guest))) == (["ops", "guest"], ["guest"])


def test_a_key_may_come_in_x_api_key(server):
    name = Team(server).tenant.name
    assert server.request("GET", "/v1/models", headers={"x-api-key": name})[0] == 200
    assert server.request("GET", "/v1/models", headers={"x-api-key": name + "x"})[0] == 401
