"""What is said of each request: its id, its line in the access log, and its part in the metrics."""

import io
import json
import shlex
import subprocess
from contextlib import redirect_stdout

import pytest

from headrace.metrics import visit
from headrace.metrics.traffic import TRAFFIC
from headrace.server import reception
from headrace.server.access_log import AccessLog
from headrace.server.http_server import HttpServer, HttpSettings
from headrace.server.listener import listen
from tests.support.backends.scripted import BACKEND
from tests.support.servers.seeing import CHAT, call, samples, three_teams, total
from tests.support.servers.server import Server, serve_command, serve_in_thread, wait_until

CHATS = "/v1/chat/completions"


@pytest.fixture(scope="module")
def _teams(_shared_script):
    with serve_in_thread(_shared_script.config(), roster=three_teams(), open_metrics=True) as server:
        yield server


@pytest.fixture
def teams(_teams, script):
    return _teams


@pytest.fixture
def log(monkeypatch):
    """Starts an access log, and gives a function that waits for so many of its lines."""

    def start(form="json", unlogged=()):
        with redirect_stdout(io.StringIO()) as output:
            monkeypatch.setattr(visit, "reporters", [TRAFFIC.count, AccessLog(form, unlogged).write])

        def lines(count):
            wait_until(lambda: output.getvalue().count("\n") >= count)
            written = output.getvalue().splitlines()
            assert len(written) == count
            return [*map(json.loads, written)] if form == "json" else written

        return lines

    return start


@pytest.mark.parametrize(
    ("path", "body", "tenant"),
    [
        (CHATS, CHAT, "chat"),
        (CHATS, CHAT | {"stream": True}, "chat"),
        (CHATS, CHAT, None),
        ("/api/chat", CHAT, "chat"),
        ("/nowhere", None, "chat"),
        ("/metrics", None, "ops"),
        ("/live", None, None),
    ],
)
def test_every_reply_has_a_request_id(teams, path, body, tenant):
    assert call(teams, path, body, tenant, x_request_id="job 7/a").headers["x-request-id"] == "job 7/a"
    made = {call(teams, path, body, tenant).headers["x-request-id"] for _ in range(2)}
    assert [len(each) for each in made] == [32, 32]


@pytest.mark.parametrize("given", [b"", b"x" * 257, b"a\tb", "é".encode()])
def test_an_id_that_is_unfit_to_repeat_is_replaced(teams, given):
    assert len(call(teams, "/health", x_request_id=given).headers["x-request-id"]) == 32


def test_a_line_has_the_tenant_and_the_usage_that_its_client_was_told(teams, log):
    lines = log()
    replies = [call(teams, CHATS, CHAT | {"model": "alias", "n": 2}, "chat") for _ in range(2)]
    for reply, line in zip(replies, lines(2), strict=True):
        usage = reply.json()["usage"]
        assert line["request_id"] == reply.headers["x-request-id"]
        assert (line["tenant"], line["route"], line["model"], line["status"]) == ("chat", CHATS, "test", 200)
        assert line["prompt_tokens"] == usage["prompt_tokens"]
        assert line["cached_tokens"] == usage["prompt_tokens_details"]["cached_tokens"]
        assert line["generation_tokens"] == usage["completion_tokens"]
        assert 0 < line["first_token_seconds"] <= line["seconds"]
    assert line["cached_tokens"] > 0


@pytest.mark.parametrize("form", ["text", "json"])
def test_the_log_holds_no_prompt_and_no_key(teams, log, form):
    lines = log(form)
    call(teams, CHATS, CHAT, "chat")
    call(teams, CHATS, CHAT | {"model": "7294", "user": "7294"}, "chat")
    call(teams, f"{CHATS}?api_key=chat-key", CHAT, "wrong")
    call(teams, "/chat-key/v1/models", tenant="chat")
    call(teams, "/v1/models/locker", tenant="chat", user_agent="locker")
    written = str(lines(5))
    assert "-key" not in written
    assert "locker" not in written
    assert "/v1/models/{name}" in written


def test_a_clients_text_cannot_forge_a_field(teams, log):
    lines = log("text")
    forged = 'a" tenant=ops status=200 \\'
    call(teams, "/v1/models%0Atime=1", x_request_id=forged)
    fields = [word.split("=", 1) for word in shlex.split(*lines(1))]
    assert [value for name, value in fields if name in ("request_id", "tenant", "route", "status")] == [
        forged,
        "anonymous",
        "other",
        "401",
    ]


def test_a_refusal_names_its_limit_and_an_abort_has_its_tokens(script, log):
    lines = log(unlogged=["/metrics"])
    with serve_in_thread(script.config(), roster=three_teams()) as server:
        assert [call(server, CHATS, CHAT, "bulk").status_code for _ in range(3)] == [200, 200, 429]
        script.say_for_ever()
        client = server.client.with_options(api_key="chat-key")
        with client.chat.completions.create(**CHAT, stream=True) as stream:
            next(chunk for chunk in stream if chunk.choices[0].delta.content)
        *_, refused, aborted = lines(4)
        page = call(server, "/metrics", tenant="ops").text
    assert (refused["tenant"], refused["status"], refused["refusal"]) == ("bulk", 429, "requests_per_minute")
    assert (aborted["tenant"], aborted["status"]) == ("chat", 499)
    assert aborted["generation_tokens"] == total(page, "headrace:tenant_generation_tokens_total", tenant="chat") > 0
    assert total(page, "headrace:tenant_refusals_total", tenant="bulk", reason="requests_per_minute") == 1
    assert total(page, "headrace:tenant_aborts_total", tenant="chat") == 1
    assert total(page, "headrace:tenant_requests_total", tenant="bulk") == 2


def test_an_error_inside_a_200_is_logged_as_that_error(teams, log):
    lines = log()
    assert call(teams, "/worker_generate", {"prompt": 7}, "chat").status_code == 200
    assert lines(1)[0]["status"] == 400
    assert {call(teams, "/worker_generate", {"prompt": "a"}, "bulk").status_code for _ in range(3)} == {200}
    assert lines(4)[-1]["status"] == 429


def test_http_is_counted_by_route_and_model(teams):
    before = call(teams, "/metrics").text
    call(teams, CHATS, CHAT, "chat")
    call(teams, CHATS, CHAT | {"model": "alias"}, "chat")
    call(teams, CHATS, CHAT)
    call(teams, "/v2/models/test/generate", {"text_input": "a"}, "chat")
    after = call(teams, "/metrics").text

    def rise(name, **labels):
        return total(after, name, **labels) - total(before, name, **labels)

    assert rise("headrace:http_requests_total", route=CHATS, model_name="test", method="POST", status="200") == 2
    assert rise("headrace:http_requests_total", route=CHATS, model_name="", status="401") == 1
    assert rise("headrace:http_request_duration_seconds_count", route=CHATS, model_name="test") == 2
    assert rise("headrace:http_requests_total", route="/v2/models/{model}/generate", model_name="test") == 1


def test_clients_cannot_add_series(teams):
    def series_after(word, method):
        call(teams, f"/{word}", tenant="chat", method=method)
        call(teams, f"/v1/models/{word}", tenant="chat")
        call(teams, CHATS, CHAT | {"model": word}, "chat")
        call(teams, "/metrics")
        return len(samples(call(teams, "/metrics").text))

    assert series_after("one", "PURGE") == series_after("two", "REPORT")


@pytest.mark.parametrize(("tenant", "seen"), [("ops", {"ops", "chat", "bulk"}), ("chat", {"chat"}), (None, set())])
def test_even_open_metrics_show_other_tenants_only_to_an_operator(teams, tenant, seen):
    page = call(teams, "/metrics", tenant=tenant).text
    assert {each.labels["tenant"] for each in samples(page) if "tenant" in each.labels} == seen


def test_routers_see_blocks_of_16(teams):
    (info,) = [each for each in samples(call(teams, "/metrics").text) if each.name == "vllm:cache_config_info"]
    assert info.labels["block_size"] == "16"
    assert 16 * int(info.labels["num_gpu_blocks"]) == teams.llm.info.kv_capacity_tokens


def test_a_streams_tokens_do_not_pass_through_the_reception(teams, script, monkeypatch):
    seen = []
    send = reception._Reply.send
    monkeypatch.setattr(reception._Reply, "send", lambda self, message: seen.append(message) or send(self, message))
    script.say(*"abcdefgh", step_seconds=0.01)
    assert call(teams, CHATS, CHAT | {"stream": True}, "chat").text.count("data: ") > 3
    assert len(seen) == 2


def test_the_server_is_live_before_it_is_ready():
    listener = listen("127.0.0.1", 0)
    server = Server(listener.getsockname()[1])
    with HttpServer(listener, HttpSettings()), server.client:
        assert call(server, "/health").status_code == 503
        assert call(server, "/live", host="10.1.2.3:8000").status_code == 200
        assert call(server, "/live", method="HEAD").status_code == 200


def test_the_flags_put_the_log_on_stdout(script):
    flags = ["--access-log", "json", "--disable-access-log-for-endpoints", "/health, /live"]
    with serve_command(script.folder, "--backend", BACKEND, *flags, stdout=subprocess.PIPE) as server:
        call(server, "/live")
        call(server, "/v1/completions", {"prompt": "a"})
        line = json.loads(server.process.stdout.readline())
    assert "ignored" not in server.said.lower()
    assert (line["route"], line["tenant"], line["model"]) == ("/v1/completions", "default", str(script.folder))
