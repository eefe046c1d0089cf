import json
import math

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.limits import MAX_BODY_BYTES
from headrace.protocols.openai.requests import ChatRequest, CompletionRequest
from tests.support.backends.scripted import CONTEXT
from tests.support.servers.mutations import json_values

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
VALID = {CHAT: {"messages": [{"role": "user", "content": "hi"}]}, COMPLETIONS: {"prompt": "hi"}}

WRONG_ON_BOTH = [
    ("temperature", math.nan),
    ("temperature", 10**400),
    ("temperature", "hot"),
    ("top_p", 0),
    ("n", "two"),
    ("n", 10**6),
    ("seed", 2**64),
    ("max_tokens", 0),
    ("max_tokens", 1.5),
    ("max_tokens", CONTEXT + 1),
    ("min_tokens", -1),
    ("stop", ["\ud800"]),
    ("stop_token_ids", [10**6]),
    ("logit_bias", {"1000000": 1}),
    ("logit_bias", {"x": 1}),
    ("logit_bias", {"\ud800": 1}),
    ("logit_bias", {"5": math.nan}),
    ("logit_bias", {"5": "up"}),
    ("prompt_logprobs", 21),
    ("priority", 2**31),
    ("cache_salt", ""),
    ("cache_salt", "\udc00"),
    ("stream", "maybe"),
    ("stream_options", {"include_usage": True}),
    ("response_format", {"type": "json_schema"}),
    ("response_format", {"type": "yaml"}),
    ("structured_outputs", {"choice": []}),
    ("structured_outputs", {"choice": ["a"], "regex": "a"}),
    ("structured_outputs", {}),
    ("allowed_token_ids", [10**6]),
    ("logprob_token_ids", [10**6]),
    ("truncate_prompt_tokens", 0),
    ("best_of", 2),
    ("request_id", "r" * 257),
    ("request_id", "\ud800"),
]
WRONG = [
    *((path, field, value) for path in VALID for field, value in WRONG_ON_BOTH),
    *((COMPLETIONS, "prompt", value) for value in [None, "", [], [[]], [-1], [10**6], [1.5], ["a", 1], "\ud800"]),
    *((CHAT, "messages", value) for value in [None, [], "hi", ["hi"], [{"content": "hi"}], [{"role": "user"}]]),
    *((CHAT, "messages", [{"role": "user", "content": value}]) for value in [5, "\ud800", [{"type": "text"}]]),
    (CHAT, "max_completion_tokens", 0),
    (CHAT, "top_logprobs", 2),
    (CHAT, "continue_final_message", True),
    (CHAT, "tools", [{"type": "function", "function": {"name": '"'}}]),
    (CHAT, "tools", [{"type": "web_search"}]),
    (CHAT, "tool_choice", "required"),
    (COMPLETIONS, "logprobs", 21),
    (COMPLETIONS, "suffix", "the end"),
]


def test_wrong_fields_get_a_400_that_names_them_while_a_stream_goes_on(server, script):
    script.say_for_ever()
    with server.client.completions.create(model="test", prompt="hi", max_tokens=8000, stream=True) as stream:
        next(stream)
        for path, field, value in WRONG:
            status, reply = server.post(path, VALID[path] | {"max_tokens": 1, field: value})
            assert status == 400, (path, field, value)
            error = reply["error"]
            assert (error["param"] or "").startswith(field) and field in error["message"], (path, field, value, error)
            assert (error["type"], error["code"]) == ("BadRequestError", 400)
        script.say(end="yes")
        assert any("yes" in chunk.choices[0].text for chunk in stream)


@pytest.mark.parametrize(("path", "request_type"), [(CHAT, ChatRequest), (COMPLETIONS, CompletionRequest)])
def test_no_value_in_any_field_breaks_the_server(server, path, request_type):
    @settings(max_examples=200)
    @given(st.dictionaries(st.sampled_from(request_type.__struct_fields__), json_values, min_size=1, max_size=2))
    def check(fields):
        assert server.request("POST", path, VALID[path] | {"max_tokens": 2} | fields)[0] in (200, 400, 404)

    check()


def test_harmless_values_of_unsupported_fields_and_unknown_fields_pass(server):
    fields = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "best_of": 1, "user": "u"}
    assert server.post(CHAT, VALID[CHAT] | fields | {"stop": [], "logit_bias": {"20": -1e9}, "seed": -1})[0] == 200


def test_an_image_is_refused_by_name(server):
    content = [{"type": "text", "text": "What is it?"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    with pytest.raises(openai.BadRequestError, match="image_url") as caught:
        server.client.chat.completions.create(model="test", messages=[{"role": "user", "content": content}])
    assert caught.value.param == "messages[0].content[1]"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [CONTEXT, CONTEXT + 400])
def test_a_prompt_that_leaves_no_room_is_refused_with_both_lengths(server, stream, length):
    with pytest.raises(openai.BadRequestError, match=f"maximum context length is {CONTEXT} .* {length} tokens"):
        server.client.completions.create(model="test", prompt="x" * length, stream=stream)


def test_another_model_is_not_found(server):
    with pytest.raises(openai.NotFoundError, match="gpt-4"):
        server.client.completions.create(model="gpt-4", prompt="hi")


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"prompt": "\xff"}', b"[" * 100_000], ids=len)
def test_a_body_that_is_no_json_object_is_a_400(server, body):
    status, reply = server.post(COMPLETIONS, body)
    assert (status, "JSON" in reply["error"]["message"]) == (400, True)


def test_the_content_type_must_be_json(server):
    def status(content_type):
        return server.request("POST", COMPLETIONS, VALID[COMPLETIONS], {"content-type": content_type})[0]

    assert (status("text/plain"), status("Application/JSON; charset=utf-8")) == (400, 200)


def test_a_body_past_the_limit_is_refused_before_it_is_read(server):
    status, body = server.request("POST", COMPLETIONS, b"", {"content-length": str(MAX_BODY_BYTES + 1)})
    assert (status, json.loads(body)["error"]["code"]) == (413, 413)
