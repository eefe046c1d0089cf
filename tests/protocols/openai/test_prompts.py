"""Tokenising, truncation, and the other fields and routes that vLLM adds."""

import pytest

from tests.support.backends.scripted import CHOSEN_LOGPROB, CONTEXT, RIVAL_LOGPROB, TEMPLATE
from tests.support.servers.server import wait_until

HI = [{"role": "user", "content": "hi"}]


def test_text_goes_to_tokens_and_back_however_long_it_is(server, script):
    text = "<s>鹭" + "a" * CONTEXT
    status, reply = server.post("/tokenize", {"prompt": text, "return_token_strs": True})
    encoding = script.tokenizer.encode(text)
    assert status == 200 and (reply["tokens"], reply["token_strs"]) == (encoding.ids, encoding.tokens)
    assert (reply["count"], reply["max_model_len"]) == (CONTEXT + 4, CONTEXT)
    assert server.post("/detokenize", {"tokens": reply["tokens"]}) == (200, {"prompt": text})
    assert server.post("/detokenize", {"tokens": []}) == (200, {"prompt": ""})


def test_messages_are_counted_as_a_chat_counts_them(server):
    usage = server.client.chat.completions.create(model="test", messages=HI).usage
    assert server.post("/tokenize", {"messages": HI})[1]["count"] == usage.prompt_tokens


@pytest.mark.parametrize(("path", "body"), [("/tokenize", {}), ("/detokenize", {"tokens": [10**6]})])
def test_a_wrong_request_for_the_tokenizer_is_a_400(server, path, body):
    assert server.post(path, body)[0] == 400


def test_tokenizer_info_has_the_template_and_the_special_tokens(server):
    info = server.client.get(f"{server.url}/tokenizer_info", cast_to=object)
    assert (info["chat_template"], info["eos_token"]) == (TEMPLATE, "</s>")


@pytest.mark.parametrize(("side", "kept"), [(None, "def"), ("left", "def"), ("right", "abc")])
def test_a_prompt_is_truncated_on_request_and_the_reply_says_so(server, side, kept):
    fields = {"prompt": "abcdef", "echo": True, "truncate_prompt_tokens": 3, "truncation_side": side}
    _, reply = server.post("/v1/completions", fields)
    assert reply["choices"][0]["text"] == f"{kept}ok"
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens_details"]["truncated_tokens"]) == (3, 3)


def test_truncating_to_what_fits_leaves_room_for_max_tokens(server):
    fields = {"messages": [{"role": "user", "content": "a" * CONTEXT}], "max_tokens": 10}
    assert server.post("/v1/chat/completions", fields)[0] == 400
    _, reply = server.post("/v1/chat/completions", fields | {"truncate_prompt_tokens": -1})
    assert reply["usage"]["prompt_tokens"] == CONTEXT - 10


def test_logprob_token_ids_reports_the_tokens_that_it_names(server, script):
    fields = {"max_tokens": 1, "logprob_token_ids": [script.id("a"), script.id("ok"), script.id("b")]}
    expected = {"ok": CHOSEN_LOGPROB, "a": RIVAL_LOGPROB, "b": RIVAL_LOGPROB}
    _, reply = server.post("/v1/completions", {"prompt": "hi"} | fields)
    assert reply["choices"][0]["logprobs"]["top_logprobs"] == [expected]
    reply = server.client.chat.completions.create(model="test", messages=HI, logprobs=True, extra_body=fields)
    assert {top.token: top.logprob for top in reply.choices[0].logprobs.content[0].top_logprobs} == expected


@pytest.mark.parametrize(("header", "status"), [("-3", 200), ("high", 400), (str(2**31), 400)])
def test_the_priority_header_is_read_as_the_field_is(server, header, status):
    assert server.request("POST", "/v1/completions", {"prompt": "hi"}, {"X-Vllm-Priority": header})[0] == status


def test_a_reply_bears_the_id_that_its_request_gave_even_if_another_has_it_too(server, script):
    script.say_for_ever()
    body = {"prompt": "hi", "request_id": "mine", "max_tokens": 8000, "stream": True, "prompt_logprobs": 0}
    with server.post_without_reading("/v1/completions", body):
        wait_until(lambda: server.request("GET", "/load") == (200, b'{"server_load":1}'))
        assert server.post("/v1/completions", body | {"max_tokens": 1, "stream": False})[1]["id"] == "cmpl-mine"
    wait_until(lambda: server.request("GET", "/load") == (200, b'{"server_load":0}'))


@pytest.mark.parametrize(
    ("path", "name"),
    [("/pooling", "hidden states"), ("/v1/audio/speech", "audio")],
)
def test_what_is_absent_is_refused_by_name(server, path, name):
    status, reply = server.post(path, {"input": "hi"})
    assert status == 501 and name in reply["error"]["message"]
