"""The text of an answer is the same on both routes, streamed or not."""

from typing import NamedTuple

import pytest

from tests.support.backends.scripted import CONTEXT, TEMPLATE, ScriptedModel
from tests.support.models.toy_tokenizers import BOS, END_OF_TURN, EOS, sentencepiece
from tests.support.servers.server import serve_in_thread


class Answer(NamedTuple):
    text: str
    finish_reason: str
    stop_reason: str | int | None
    completion_tokens: int


@pytest.fixture(params=["chat", "completions", "chat streamed", "completions streamed"])
def ask(request, server):
    chat, stream = "chat" in request.param, "streamed" in request.param

    def ask(prompt="hi", server=server, **fields):
        options = {"model": "test", "extra_body": fields}
        if stream:
            options |= {"stream": True, "stream_options": {"include_usage": True}}
        if chat:
            reply = server.client.chat.completions.create(messages=[{"role": "user", "content": prompt}], **options)
        else:
            reply = server.client.completions.create(prompt=prompt, **options)
        chunks = list(reply) if stream else [reply]
        choices = [choice for chunk in chunks for choice in chunk.choices]
        pieces = [(c.delta if stream else c.message).content if chat else c.text for c in choices]
        assert all(pieces[1:-1]), "an empty delta between the first and the last"
        assert not any(choice.finish_reason for choice in choices[:-1])
        last = choices[-1]
        return Answer("".join(pieces), last.finish_reason, last.stop_reason, chunks[-1].usage.completion_tokens)

    return ask


@pytest.fixture
def say(script):
    return lambda *pieces, **options: script.say(*pieces, step_seconds=0.002, **options)  # so that deltas seldom merge


def test_a_character_split_across_tokens_arrives_whole(ask, say):
    say(b" \xe9\xb9", b"\xad", b"\xe9", b"\xb9", b"\xad")
    assert ask() == (" 鹭鹭", "stop", None, 6)


def test_a_character_cut_off_by_the_limit_becomes_one_replacement(ask, say):
    say(b" \xe9\xb9", b"\xad")
    assert ask(max_tokens=1) == (" \ufffd", "length", None, 1)


def test_a_stop_string_across_tokens_is_never_shown(ask, say):
    say("ok", " EN", "D", "ED now", end="ok")
    assert ask(stop=["ENDED"]) == ("ok ", "stop", "ENDED", 4)


def test_held_text_is_released_when_it_is_no_stop_string(ask, say):
    say("ok", " EN", "D", "ING")
    assert ask(stop=["ENDED"]) == ("ok ENDING", "stop", None, 5)


def test_held_text_is_released_at_the_end(ask, say):
    say("ok", " EN", "D")
    assert ask(stop=["ENDED"]) == ("ok END", "stop", None, 4)
    assert ask(stop=["ENDED"], max_tokens=3) == ("ok END", "length", None, 3)


def test_the_stop_string_is_cut_unless_it_is_asked_for(ask, say):
    say("yes", "##", "#no")
    assert ask(stop="###", max_tokens=3) == ("yes", "stop", "###", 3)
    assert ask(stop="###", include_stop_str_in_output=True).text == "yes###"


def test_every_end_id_of_the_model_stops_it_and_ignore_eos_disables_all(ask, say):
    say("ok", END_OF_TURN, EOS, end="yes")
    assert ask(skip_special_tokens=False) == ("ok", "stop", None, 2)
    assert ask(ignore_eos=True, max_tokens=4) == ("okyes", "length", None, 4)
    assert ask(ignore_eos=True, max_tokens=4, skip_special_tokens=False).text == "ok<|end|></s>yes"


def test_a_stop_id_is_reported_and_left_out_of_the_text(ask, say, script):
    say("ok", "yes", "ok")
    assert ask(stop_token_ids=[script.id("yes")], ignore_eos=True) == ("ok", "stop", script.id("yes"), 2)


def test_null_means_absent(ask):
    fields = ["temperature", "max_tokens", "stop", "seed", "tools", "n", "logprobs", "echo", "priority", "model"]
    assert ask(**dict.fromkeys(fields)).text == "ok"


def test_an_answer_ends_with_the_context(ask, say):
    say(end="ok")
    answer = ask("x" * (CONTEXT - 10), max_tokens=100)
    assert (answer.finish_reason, answer.completion_tokens in (7, 10)) == ("length", True)  # the template adds three


@pytest.fixture(scope="module")
def llama_2(tmp_path_factory):
    model = ScriptedModel(tmp_path_factory.mktemp("llama"), sentencepiece(metaspace=True), "{{ bos_token }}" + TEMPLATE)
    with serve_in_thread(model.config()) as server:
        yield model, server


def test_sentencepiece_keeps_the_leading_spaces_of_an_answer(ask, llama_2):
    model, server = llama_2
    model.say("▁▁▁▁", "pass")
    assert ask("for x in y:\n", server).text == "    pass"


def test_a_prompt_has_one_bos_by_every_route_and_ids_are_untouched(llama_2):
    model, server = llama_2
    rendered = "<s><|user|>a</s><|assistant|>"
    expected = model.tokenizer.encode(rendered, add_special_tokens=False).ids

    def prompt_ids(path, **fields):
        reply = server.post(path, {"prompt_logprobs": 0, "max_tokens": 1, **fields})[1]
        return [int(*position) for position in (reply | reply["choices"][0])["prompt_logprobs"][1:]]

    chat = {"messages": [{"role": "user", "content": "a"}]}
    assert expected[0] == BOS != expected[1]
    assert prompt_ids("/v1/chat/completions", **chat) == expected[1:]
    assert prompt_ids("/v1/chat/completions", **chat, add_special_tokens=True) == expected[1:]
    assert prompt_ids("/v1/completions", prompt=rendered) == expected[1:]
    assert prompt_ids("/v1/completions", prompt=rendered.removeprefix("<s>")) == expected[1:]
    assert prompt_ids("/v1/completions", prompt=[20, 21]) == [21]
