"""POST /v1/messages, through the anthropic client."""

import itertools
import json
import re

import anthropic
import pydantic
import pytest
from anthropic.types import Message

from headrace.protocols.anthropic import stream as message_stream
from headrace.tenants import Tenant
from headrace.tenants.roster import Member, Roster, hash_key
from tests.support.backends.scripted import CONTEXT
from tests.support.servers.server import serve_in_thread

HI = [{"role": "user", "content": "hi"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "weather", "description": "Of a city", "input_schema": SCHEMA}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
both_modes = pytest.mark.parametrize("stream", [False, True])


def create(server, stream=False, **fields):
    fields = {"model": "test", "max_tokens": 32_000, "messages": HI} | fields
    if stream:
        with server.anthropic.messages.stream(**fields) as events:
            message = events.get_final_message()
    else:
        message = server.anthropic.messages.create(**fields)
    return Message.model_validate(message.to_dict())  # the client itself checks no types


def text(words):
    return {"type": "text", "text": words}


@both_modes
def test_a_thought_a_text_and_calls_come_as_blocks_and_go_back_as_they_were_written(model, stream):
    written = f"<think>Hm é</think>Looking.{CALL}"
    model.script.spell_out(written)
    message = create(model, stream, tools=TOOLS)
    thought, words, call = message.content
    assert (thought.thinking, bool(thought.signature), words.text) == ("Hm é", True, "Looking.")
    assert (call.name, call.input, message.stop_reason) == ("weather", {"city": "Oslo"}, "tool_use")

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [text("No")], "is_error": True}
    history = [
        *HI,
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result, text("So?")]},
    ]
    usage = create(model, stream, tools=TOOLS, messages=history).usage
    assert model.prompt().endswith(f"{written}</s><|user|>Result: Error: No</s><|user|>So?</s><|assistant|>")
    counted = model.anthropic.messages.count_tokens(model="test", messages=history, tools=TOOLS).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens == counted
    assert usage.cache_read_input_tokens > len(written)


@both_modes
def test_a_call_that_is_cut_off_is_text(model, stream):
    model.script.spell_out(CALL)
    message = create(model, stream, tools=TOOLS, max_tokens=CALL.index("slo"))
    (block,) = message.content
    assert (block.text, message.stop_reason) == ('{"name": "weather", "arguments": {"city": "O', "max_tokens")


@both_modes
def test_the_reason_says_what_ended_the_answer(model, stream):
    def ending(**fields):
        message = create(model, stream, **fields)
        return message.stop_reason, message.stop_sequence, message.usage.output_tokens

    assert ending() == ("end_turn", None, 2)
    model.script.say("ok", end="yes")
    assert ending(stop_sequences=["ye"]) == ("stop_sequence", "ye", 2)
    assert ending(max_tokens=3) == ("max_tokens", None, 3)
    long = [{"role": "user", "content": "x" * (CONTEXT - 8)}]
    assert ending(messages=long, max_tokens=10**12) == ("model_context_window_exceeded", None, 5)


@pytest.mark.parametrize(
    ("choice", "kinds"),
    [
        ({"type": "auto"}, ["tool_use", "tool_use"]),
        ({"type": "any", "disable_parallel_tool_use": True}, ["tool_use"]),
        ({"type": "tool", "name": "weather"}, ["tool_use"]),
        ({"type": "none"}, ["text"]),
    ],
)
def test_tool_choice_is_honoured(model, choice, kinds):
    model.script.spell_out(f"{CALL}\n{CALL}")
    assert [
        block.type for block in create(model, True, tools=TOOLS, tool_choice=choice, max_tokens=200).content
    ] == kinds


def test_a_typed_result(model):
    class Verdict(pydantic.BaseModel):
        fine: bool

    message = model.anthropic.messages.parse(model="test", max_tokens=99, messages=HI, output_format=Verdict)
    assert message.parsed_output == Verdict(fine=False)


def test_a_last_message_of_the_assistant_is_continued(model):
    message = create(model, messages=[*HI, {"role": "assistant", "content": "Well"}])
    assert (model.prompt(), message.content[0].text) == ("<|user|>hi</s><|assistant|>Well", "ok")


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"thinking": {"type": "disabled"}}, "</s><|assistant|><think></think>"),
        ({"thinking": {"type": "adaptive"}}, "</s><|assistant|>"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "low<|assistant|>"),
        ({"output_config": {"effort": "max"}}, "high<|assistant|>"),
    ],
)
def test_thinking_reaches_the_template(model, fields, ending):
    create(model, **fields)
    assert model.prompt().endswith(ending)


@pytest.mark.parametrize("as_blocks", [False, True])
def test_what_claude_code_sends_is_cached_from_the_second_turn(model, as_blocks):
    history = []
    computed = 0
    for turn in range(3):
        billing = f"x-anthropic-billing-header: cc_version=2.1.{turn}; cch={turn};"
        rules = f"You write code. {as_blocks}"
        history.append({"role": "user", "content": [text(f"Step {turn}") | {"cache_control": {"type": "ephemeral"}}]})
        history.append({"role": "system", "content": f"Reminder {turn}"})
        message = model.anthropic.beta.messages.create(
            model="claude-haiku-4-5",
            max_tokens=32_000,
            system=[text(billing), text(rules)] if as_blocks else f"{billing}\n{rules}",
            messages=history,
            tools=[{"type": "web_search_20250305", "name": "web_search"}, TOOLS[0] | {"defer_loading": False}],
            thinking={"type": "adaptive"},
            metadata={"user_id": "someone"},
            extra_body={"context_management": {"edits": []}, "next_release": 1},
        )
        assert message.usage.cache_read_input_tokens >= computed
        computed = message.usage.input_tokens + message.usage.cache_read_input_tokens
        history[-2]["content"] = f"Step {turn}"
        history.append({"role": "assistant", "content": message.content})
    assert message.model == "test"
    assert [word in model.prompt() for word in (rules, "Reminder 0", "billing", "web_search")] == [1, 1, 0, 0]


def test_an_image_is_a_note_unless_it_is_what_is_asked_about(model):
    call = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [IMAGE]}
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Rain"}}
    history = [
        {"role": "user", "content": [IMAGE]},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "AAAA"}, call]},
        {"role": "user", "content": [result, document]},
    ]
    create(model, messages=history)
    assert [model.prompt().count(words) for words in ("[image left out", "Notes\nRain", "AAAA")] == [2, 1, 0]
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\] is of type 'image'"):
        create(model, messages=history[:1])


@both_modes
@pytest.mark.parametrize(
    ("fields", "kind", "words"),
    [
        ({"model": "gpt-4"}, "not_found_error", "gpt-4"),
        ({"max_tokens": 0}, "invalid_request_error", "max_tokens"),
        ({"extra_body": {"mcp_servers": [{"name": "a"}]}}, "invalid_request_error", "mcp_servers is not supported"),
        ({"tool_choice": {"type": "tool", "name": "absent"}}, "invalid_request_error", "tool_choice"),
        ({"messages": [{"role": "user", "content": "x" * CONTEXT}]}, "invalid_request_error", "prompt is too long"),
    ],
)
def test_a_refusal_has_anthropics_form_and_names_its_cause(model, stream, fields, kind, words):
    with pytest.raises(anthropic.APIStatusError, match=words) as refusal:
        create(model, stream, **fields)
    assert refusal.value.status_code in (400, 404)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", kind)


def test_so_has_one_for_a_key_a_quota_a_route_or_overload(script):
    def refusal(key, path="/v1/messages"):
        body = {"max_tokens": 9, "messages": HI, "stream": True}
        status, reply = server.request("POST", path, body, {"x-api-key": key})
        return status, status == 200 or json.loads(reply)["error"]["type"]

    members = [Member(Tenant("a"), [hash_key("a")]), Member(Tenant("b", requests_per_minute=1), [hash_key("b")])]
    with serve_in_thread(script.config(max_num_queued_reqs=1), roster=Roster(members)) as server:
        assert refusal("wrong") == (401, "authentication_error")
        assert refusal("a", "/v1/messages/batches") == (404, "not_found_error")
        assert [refusal("b"), refusal("b")] == [(200, True), (429, "rate_limit_error")]
        script.say_for_ever()
        server.client.api_key = "a"
        with server.client.completions.create(model="test", prompt="hi", max_tokens=8000, stream=True):
            assert refusal("a") == (503, "overloaded_error")


def test_pings_fill_the_wait_for_the_first_token(model, monkeypatch):
    monkeypatch.setattr(message_stream, "PING_SECONDS", 0.001)
    model.script.say("ok", step_seconds=0.05)
    long = [{"role": "user", "content": "several steps " * 500}]
    _, body = model.request("POST", "/v1/messages", {"max_tokens": 1, "messages": long, "stream": True})
    names = [name for name, _ in itertools.groupby(re.findall(r"^event: (\w+)", body.decode(), re.MULTILINE))]
    assert (names[:3], names[-1]) == (["message_start", "ping", "content_block_start"], "message_stop")
