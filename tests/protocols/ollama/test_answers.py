"""/api/chat and /api/generate, through the `ollama` package."""

import json

import ollama
import pydantic
import pytest

from tests.support.servers.server import is_idle, wait_until

HI = [{"role": "user", "content": "hi"}]
CALL = '<tool_call>{{"name": "add", "arguments": {{"a": {}, "b": 2}}}}</tool_call>'


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def chat(client, stream, messages=HI, **fields):
    """The reply's last object, holding all its text and calls."""
    if not stream:
        return client.chat("test", messages, **fields)
    *chunks, last = client.chat("test", messages, stream=True, **fields)
    assert not any(chunk.done for chunk in chunks)
    last.message.content = "".join(chunk.message.content for chunk in chunks)
    last.message.thinking = "".join(chunk.message.thinking or "" for chunk in chunks) or None
    last.message.tool_calls = [call for chunk in chunks for call in chunk.message.tool_calls or ()] or None
    return last


def prompt_of(server, message):
    return server.llm.get_tokenizer().decode(message.prompt, skip_special_tokens=False)


@pytest.mark.parametrize("stream", [False, True])
def test_text_is_whole_and_stops_before_a_stop_string(client, script, stream):
    script.say("ok", b" \xe9\xb9", b"\xad", " EN", "D", "ED now", step_seconds=0.002)
    reply = chat(client, stream, options={"stop": ["ENDED"]})
    assert (reply.message.content, reply.done, reply.done_reason, reply.eval_count) == ("ok 鹭 ", True, "stop", 6)
    reply = chat(client, stream, options={"num_predict": 2})
    assert (reply.message.content, reply.done_reason) == ("ok \ufffd", "length")


def test_a_reply_streams_by_default_whatever_the_content_type(server):
    body = {"model": "library/TEST:latest", "prompt": "hi", "options": None, "format": None, "unknown": 1}
    _, data = server.request("POST", "/api/generate", body, {"content-type": "application/x-www-form-urlencoded"})
    lines = list(map(json.loads, data.removesuffix(b"\n").split(b"\n")))
    assert [(line["model"], line["response"], line["done"]) for line in lines] == [
        ("library/TEST:latest", "ok", False),
        ("library/TEST:latest", "", True),
    ]


def test_counts_hold_after_a_cache_hit_and_durations_are_true(client, script):
    script.say("ok", "ok", "ok", step_seconds=0.02)
    for _ in range(2):
        reply = client.chat("test", [{"role": "user", "content": "x" * 197}])
        assert (reply.prompt_eval_count, reply.eval_count) == (200, 4)
        assert reply.prompt_eval_duration + reply.eval_duration >= 4 * 0.02e9
        assert reply.prompt_eval_duration >= 0.02e9
        assert reply.total_duration >= reply.load_duration + reply.prompt_eval_duration + reply.eval_duration


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"top_k": None, "num_gpu": 1, "new": 1}, {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "max_tokens": 8187}),
        ({"top_k": 7.0, "seed": -1, "num_predict": -1}, {"top_k": 7, "seed": None, "max_tokens": 8187}),
        ({"repeat_penalty": 1.1, "seed": 3, "top_p": 0}, {"repetition_penalty": 1.1, "seed": 3, "top_p": 1e-5}),
        ({"repeat_penalty": 1.1}, {"penalty_window": 64}),
        ({"presence_penalty": 1, "repeat_last_n": 8}, {"presence_penalty": 1, "penalty_window": 8}),
        ({"repeat_penalty": 1.1, "repeat_last_n": -1}, {"penalty_window": 2**31 - 1}),
        ({"top_k": 7.9, "top_p": 1.5, "temperature": -1}, {"top_k": 7, "top_p": 1, "temperature": 0}),
        ({"top_k": -5, "num_ctx": 10**6, "typical_p": 1.0, "num_keep": 24}, {"top_k": 0}),
        ({"repeat_penalty": 1.1, "repeat_last_n": 0, "min_p": 0.1}, {"repetition_penalty": 1, "min_p": 0.1}),
    ],
)
def test_options_have_ollamas_names_and_defaults(server, submitted, options, expected):
    assert server.post("/api/chat", {"model": "test", "messages": HI, "options": options, "stream": False})[0] == 200
    assert {name: getattr(submitted[0].params, name) for name in expected} == expected


def test_generate_templates_unless_raw_and_goes_on_from_a_context(server, client, submitted):
    first = client.generate("test", "hi", system="Be")
    client.generate("test", "more", context=first.context)
    assert client.generate("test", "hi", raw=True).context is None
    opening = "<|system|>Be</s><|user|>hi</s><|assistant|>"
    prompts = [prompt_of(server, message) for message in submitted]
    assert prompts == [opening, f"{opening}ok</s><|user|>more</s><|assistant|>", "hi"]


def test_a_last_message_from_the_assistant_is_continued(server, client, submitted):
    client.chat("test", [*HI, {"role": "assistant", "content": "Well,"}])
    assert prompt_of(server, submitted[0]) == "<|user|>hi</s><|assistant|>Well,"


@pytest.mark.parametrize(("keep_alive", "reason"), [(None, "load"), ("10m", "load"), (0, "unload"), ("0s", "unload")])
def test_an_empty_request_is_a_load_or_an_unload(client, keep_alive, reason):
    for reply in (client.chat("test", keep_alive=keep_alive), client.generate("test", keep_alive=keep_alive)):
        assert (reply.done, reply.done_reason) == (True, reason)


def test_logprobs(client):
    (entry,) = client.generate("test", "hi", logprobs=True, top_logprobs=2, options={"num_predict": 1}).logprobs
    assert (entry.token, entry.logprob, [top.logprob for top in entry.top_logprobs]) == ("ok", -0.25, [-0.25, -2])


class Verdict(pydantic.BaseModel, extra="forbid"):
    fine: bool


def test_format_holds_whatever_the_model_would_say(client):
    assert json.loads(client.generate("test", "hi", format={"enum": ["a"]}).response) == "a"
    Verdict.model_validate_json(client.chat("test", HI, format=Verdict.model_json_schema()).message.content)
    assert client.generate("test", "hi", format="json", options={"num_predict": 1}).response == "{"


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_is_on_by_default_and_format_binds_only_the_answer(capable, stream):
    capable.script.spell_out('Hm, no.</think>{"fine": true}')
    message = chat(capable.ollama, stream, format=Verdict.model_json_schema()).message
    assert (message.thinking, json.loads(message.content)) == ("Hm, no.", {"fine": True})
    capable.script.spell_out("Yes.")
    message = chat(capable.ollama, stream, think=False).message
    assert (message.thinking, message.content) == (None, "Yes.")


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_trip(capable, submitted, stream):
    capable.script.spell_out(f"Adding. {CALL.format(1)}{CALL.format(5)}")
    reply = chat(capable.ollama, stream, tools=[add], think=False)
    assert (reply.message.content, reply.done_reason) == ("Adding.", "stop")
    sums = [add(**call.function.arguments) for call in reply.message.tool_calls]
    assert sums == [3, 7]

    capable.script.say("ok")
    results = [{"role": "tool", "tool_name": "add", "content": str(total)} for total in sums]
    assert (
        chat(capable.ollama, stream, [*HI, reply.message, *results], tools=[add], think=False).message.content == "ok"
    )
    calls = '(000000001 {"a": 1, "b": 2})(000000002 {"a": 5, "b": 2})'
    assert prompt_of(capable, submitted[1]).startswith(f"[add]{calls}(000000001)(000000002)<|user|>")


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_cut_off_is_sent_as_text(capable, stream):
    capable.script.spell_out(CALL.format(1))
    reply = chat(capable.ollama, stream, tools=[add], think=False, options={"num_predict": 45})
    assert (reply.message.tool_calls, reply.done_reason) == (None, "length")
    assert reply.message.content == CALL.format(1)[len("<tool_call>") : 45]


def test_a_long_chat_loses_its_oldest_turns_and_says_so(capable, submitted, caplog):
    capable.script.say("ok")
    turns = [{"role": ("user", "assistant")[n % 2], "content": str(n) * 50} for n in range(9)]
    body = {"model": "test", "stream": False, "think": False, "messages": [{"role": "system", "content": "S"}, *turns]}
    assert capable.post("/api/chat", body)[1]["dropped_messages"] == 6
    kept = "".join(f"<|{turn['role']}|>{turn['content']}</s>" for turn in turns[6:])
    assert prompt_of(capable, submitted[0]) == f"<|system|>S</s>{kept}<|assistant|><think>\n\n</think>\n\n"
    assert "lost 6 messages" in caplog.text
    for change in ({"truncate": False}, {"messages": [*turns[:2], {"role": "user", "content": "x" * 400}]}):
        status, reply = capable.post("/api/chat", body | change)
        assert (status, "maximum context length is 256" in reply["error"]) == (400, True)


def test_a_long_prompt_is_cut_only_on_request(capable):
    body = {"model": "test", "stream": False, "raw": True, "prompt": "x" * 400}
    assert "256 tokens, and the 400" in capable.post("/api/generate", body)[1]["error"]
    _, reply = capable.post("/api/generate", body | {"truncate": True})
    assert (reply["prompt_eval_count"], reply["dropped_tokens"]) == (192, 208)


@pytest.mark.parametrize(
    ("route", "fields", "status", "words"),
    [
        ("chat", {"model": "other"}, 404, "'other' does not exist"),
        ("chat", {"think": True}, 400, "does not support thinking"),
        ("chat", {"tools": [{"function": {}}]}, 400, "tools[0] must have the form"),
        ("chat", {"messages": [HI[0] | {"images": ["AAAA"]}]}, 400, "images is not supported"),
        ("chat", {"messages": [{"content": "hi"}]}, 400, "role must be"),
        ("chat", {"messages": [{"role": "assistant", "tool_calls": [3]}]}, 400, "tool_calls[0]"),
        ("chat", {"messages": [{"role": "assistant", "tool_calls": [{}] * 1025}]}, 400, "tool_calls has 1,025 entries"),
        ("chat", {"format": "xml"}, 400, "format"),
        ("chat", {"format": {"type": "nothing"}}, 400, "nothing"),
        ("chat", {"options": {"stop": "x"}}, 400, "stop"),
        ("chat", {"options": {"typical_p": 0.5}}, 400, "typical_p is not supported"),
        ("chat", {"options": {"repeat_penalty": 5000}}, 400, "repeat_penalty must be"),
        ("chat", {"options": {"repeat_last_n": "all"}}, 400, "repeat_last_n must be"),
        ("chat", {"_debug_render_only": True}, 400, "_debug_render_only is not supported"),
        ("chat", {"cache_salt": "a", "options": {"cache_salt": "b"}}, 400, "cache_salt differ"),
        ("generate", {"options": {"cache_salt": 5}}, 400, "cache_salt must be"),
        ("generate", {"raw": True, "system": "Be"}, 400, "raw cannot go with"),
        ("generate", {"template": "{{ .Prompt }}"}, 400, "template is not supported"),
        ("generate", {"suffix": "end"}, 400, "suffix is not supported"),
        ("generate", {"context": [10**6]}, 400, "context[0]"),
    ],
)
def test_a_bad_request_names_the_cause(server, route, fields, status, words):
    given, reply = server.post(f"/api/{route}", {"model": "test", "messages": HI, "prompt": "hi"} | fields)
    assert (given, words in reply["error"]) == (status, True), reply


def test_the_client_raises_our_errors(client):
    with pytest.raises(ollama.ResponseError, match="does not exist") as caught:
        list(client.chat("other", HI, stream=True))
    assert caught.value.status_code == 404


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_costing_compute(server, script, stream):
    script.say_for_ever()
    with server.post_without_reading("/api/chat", {"model": "test", "messages": HI, "stream": stream}):
        wait_until(lambda: server.llm.stats.running == 1)
    wait_until(lambda: is_idle(server.llm))
