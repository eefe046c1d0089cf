"""Each limit admits a request that is just within it, and refuses the next size by name."""

import http.client
import itertools
import json
import socket
from types import SimpleNamespace

import pytest

from headrace import limits
from headrace.text.messages import normalize_messages
from tests.support.backends.scripted import CONTEXT, ScriptedModel
from tests.support.servers.server import PATIENCE_SECONDS, serve_in_thread, wait_until
from tests.support.servers.ways import RefusedError, Way, on, read_events

over_http = on("openai", "responses", "anthropic", "ollama", "http", "fastchat", streams=[False])
whole = on(streams=[False])


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def send(server, path, body):
    return read_events(*server.request("POST", path, body))


@over_http
def test_a_body_past_the_limit_is_refused_before_any_of_it_is_sent(way, server):
    headers = {"content-length": str(limits.MAX_BODY_BYTES + 1)}
    with pytest.raises(RefusedError, match="limit of 16 MiB"):
        read_events(*server.request("POST", way.request()[0], b"", headers))


def test_a_body_of_unknown_length_is_refused_before_it_ends(server):
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE_SECONDS) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n")
        connection.sendall(b"%x\r\n" % 2**40 + b" " * (limits.MAX_BODY_BYTES + 1))
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_a_grpc_message_past_the_limit_is_refused(server):
    with pytest.raises(RefusedError, match=f"larger than max.*{limits.MAX_BODY_BYTES}"):
        Way("triton grpc", False).ask(server, "x" * limits.MAX_BODY_BYTES)


def test_headers_past_the_limit_are_refused_before_they_end(server):
    kept_alive = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE_SECONDS)
    for _ in range(3):
        kept_alive.request("GET", "/health", headers={"cookie": "x" * (limits.MAX_HEAD_BYTES - 200)})
        assert (reply := kept_alive.getresponse()).status == 200 and not reply.read()
    with kept_alive.sock as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\ncookie: ".ljust(limits.MAX_HEAD_BYTES + 1, b"x"))
        assert connection.recv(4096).endswith(b"the headers are larger than the limit of 64 KiB")


@over_http
@pytest.mark.parametrize(
    ("filler", "words"),
    [
        (lambda: nested(limits.MAX_JSON_DEPTH), "deeper than 100 levels"),
        (lambda: [0] * limits.MAX_JSON_VALUES, "2,000,000 values"),
        (lambda: [[]] * limits.MAX_JSON_PARTS, "500,000 strings, objects and arrays"),
    ],
    ids=["depth", "values", "parts"],
)
def test_json_past_a_limit_is_refused(way, server, filler, words):
    path, body = way.request()
    with pytest.raises(RefusedError, match=words):
        send(server, path, body | {"filler": filler()})


@over_http
def test_json_at_the_deepest_level_is_served(way, server):
    path, body = way.request()
    assert send(server, path, body | {"filler": nested(limits.MAX_JSON_DEPTH - 1)})


@on("openai", "ollama", "triton", streams=[False])
def test_a_schema_may_nest_as_deep_as_a_body_and_no_deeper(way, server, script):
    def arrays(depth):
        return {"type": "array", "items": arrays(depth - 1)} if depth else {"type": "null"}

    assert way.ask(server, schema=arrays(limits.MAX_JSON_DEPTH - 3), max_tokens=1).text == "["
    with pytest.raises(RefusedError, match="deeper than 100 levels"):
        way.ask(server, schema=arrays(limits.MAX_JSON_DEPTH))


def test_json_within_a_string_has_the_same_limits(server):
    deep = json.dumps({"a": nested(limits.MAX_JSON_DEPTH)})
    with pytest.raises(RefusedError, match="deeper than 100 levels"):
        send(server, "/v1/chat/completions", {"messages": [{"role": "user", "content": ""}], "guided_json": deep})


def test_a_calls_arguments_past_the_limit_stay_unparsed_text_since_a_model_may_have_written_them():
    deep = json.dumps({"a": nested(limits.MAX_JSON_DEPTH)})
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": deep}}]}
    (message,) = normalize_messages([call])
    assert message["tool_calls"][0]["function"]["arguments"] == {"invalid_arguments": deep}


@whole
def test_a_text_far_past_the_context_is_refused_without_being_tokenised(way, server, monkeypatch):
    monkeypatch.setattr(server.llm.prompts.encoder, "encode", None)
    with pytest.raises(RefusedError, match=f"context length is {CONTEXT} .* 1,000,001 characters .* 1,000,000"):
        way.ask(server, "x" * (limits.max_characters(CONTEXT) + 1))


@on("chat", streams=[False])
def test_messages_are_limited(way, server):
    def messages(count):
        return [{"role": "user", "content": ""}] * count

    assert way.ask(server, messages(limits.MAX_MESSAGES), truncate_prompt_tokens=9).text == "ok"
    with pytest.raises(RefusedError, match="messages has 10,001 entries, and the limit is 10,000"):
        way.ask(server, messages(limits.MAX_MESSAGES + 1))


@whole
def test_stop_strings_are_limited_in_number_and_length(way, server):
    longest = "x" * limits.MAX_STOP_LENGTH
    assert way.ask(server, stop=[longest] * limits.MAX_STOP_STRINGS).text == "ok"
    with pytest.raises(RefusedError, match="stop has 65 entries, and the limit is 64"):
        way.ask(server, stop=["x"] * (limits.MAX_STOP_STRINGS + 1))
    with pytest.raises(RefusedError, match=r"stop must be .*1 to 1024 characters"):
        way.ask(server, stop=[longest + "x"])


@on("completions", "triton", streams=[False])
@pytest.mark.parametrize(
    ("field", "value", "limit"),
    [
        ("n", int, limits.MAX_CHOICES),
        ("logprobs", int, 20),
        ("stop_token_ids", lambda count: [5] * count, limits.MAX_LISTED_TOKENS),
        ("logprob_token_ids", lambda count: [5] * count, limits.MAX_LISTED_TOKENS),
    ],
)
def test_a_sampling_field_is_limited(way, server, field, value, limit):
    if way.route != "triton http":  # where several choices come as a list
        assert way.ask(server, **{field: value(limit)}).finish_reason == "stop"
    with pytest.raises(RefusedError, match=f"{field} .*{limit:,}"):
        way.ask(server, **{field: value(limit + 1)})


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/completions", {"prompt": ["a"] * 17, "n": 128}, "prompts times n must be at most 2048"),
        ("/v1/completions", {"prompt": "a" * 2000, "n": 128, "echo": True, "logprobs": 20}, "echo .* 4,000,000"),
        ("/v1/completions", {"prompt": "a", "logit_bias": dict.fromkeys(range(32_769), 1)}, "logit_bias .* 32,768"),
        ("/v1/chat/completions", {"messages": [{"role": "assistant"}], "tools": [{}] * 1025}, "tools .* 1,024"),
        ("/v1/decisions", {"input": "a", "questions": [{"type": "predicate", "instructions": ""}] * 401}, "1 to 400"),
    ],
    ids=["choices", "echo", "logit_bias", "tools", "questions"],
)
def test_a_field_of_openais_routes_is_limited(server, path, body, words):
    with pytest.raises(RefusedError, match=words):
        send(server, path, body)


def test_an_input_past_the_context_is_tokenised_for_one_question_and_not_for_each(server, monkeypatch):
    encoder, lengths = server.llm.prompts.encoder, []
    monkeypatch.setattr(encoder, "encode", lambda text, *_: lengths.append(len(text)) or [5] * len(text))
    questions = [{"type": "predicate", "instructions": ""}] * limits.MAX_QUESTIONS
    with pytest.raises(RefusedError, match="maximum context length"):
        send(server, "/v1/decisions", {"input": "a" * 100_000, "questions": questions})
    assert len(lengths) < 10


def test_a_runaway_template_fails_its_request_while_others_are_served(tmp_path, monkeypatch):
    ticks, skipped = itertools.count(), []  # the template's clock stops at one second, until the test moves it on
    clock = SimpleNamespace(thread_time=lambda: min(next(ticks) / 1000, 1) + sum(skipped))
    monkeypatch.setattr("headrace.text.sandbox.time", clock)
    endless = "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}"
    script = ScriptedModel(tmp_path, template=endless)
    chat = {"messages": [{"role": "user", "content": "hi"}]}
    with (
        serve_in_thread(script.config()) as server,
        server.post_without_reading("/v1/chat/completions", chat) as waiting,
    ):
        try:
            wait_until(lambda: next(ticks) > 50_000)
            assert server.post("/v1/completions", {"prompt": "hi"})[0] == 200
        finally:
            skipped.append(limits.MAX_TEMPLATE_SECONDS + 1)
        (reply := http.client.HTTPResponse(waiting)).begin()
        with pytest.raises(RefusedError, match="longer than the limit of 2 seconds"):
            read_events(reply.status, reply.read())
