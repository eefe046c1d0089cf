"""Log probabilities where a token is part of a character, and where there are very many."""

import asyncio
import gc
import json

import pytest

from headrace.delivery import prompt_scores
from headrace.protocols import logprobs
from headrace.protocols.long_json import encode_in_turns
from headrace.protocols.openai import logprobs as openai_logprobs
from tests.support.backends.scripted import CHOSEN_LOGPROB, ScriptedModel
from tests.support.models.toy_tokenizers import sentencepiece
from tests.support.servers.server import serve_in_thread
from tests.support.servers.ways import read_events

both_ways = pytest.mark.parametrize("stream", [False, True])
HI = [{"role": "user", "content": "hi"}]


def complete(server, **fields):
    """The text and the columns, with a stream's chunks joined."""
    events = read_events(*server.request("POST", "/v1/completions", fields))
    choices = [event["choices"][0] for event in events]
    columns = {
        name: [cell for choice in choices for cell in choice["logprobs"][name]] for name in choices[0]["logprobs"]
    }
    return "".join(choice["text"] for choice in choices), columns


def bytes_of(name):
    return bytes.fromhex(name[6:].replace("\\x", "")) if name.startswith("bytes:") else name.encode()


@both_ways
@pytest.mark.parametrize("as_ids", [False, True])
def test_offsets_count_characters_and_the_tokens_keep_every_byte(server, script, stream, as_ids):
    script.say(b" \xe9\xb9", b"\xad", "ok")
    prompt = script.tokenizer.encode("我的 K").ids if as_ids else "我的 K"
    text, columns = complete(server, prompt=prompt, echo=True, logprobs=0, max_tokens=3, stream=stream)
    assert text == "我的 K 鹭ok"
    assert columns["text_offset"] == [0, 0, 0, 1, 1, 1, 2, 3, 4, 5, 6]
    assert b"".join(map(bytes_of, columns["tokens"])) == text.encode()


@both_ways
def test_offsets_pass_over_hidden_tokens_and_count_a_broken_character_once(server, script, stream):
    script.say("ok", "<|a|>", b"\xe9", b"\xb9", "yes", b"\xff", "!")
    text, columns = complete(server, prompt="hi", logprobs=0, max_tokens=7, stream=stream)
    assert (text, columns["text_offset"]) == ("ok\ufffdyes\ufffd!", [0, 2, 2, 2, 3, 6, 7])
    text, columns = complete(server, prompt="hi", logprobs=0, max_tokens=3, skip_special_tokens=False, stream=stream)
    assert columns["text_offset"] == [0, 2, 7]


@both_ways
def test_no_alternative_is_lost_because_it_is_part_of_a_character(server, script, stream):
    script.say(b"\xe6", b"\x88", b"\x91")
    _, columns = complete(server, prompt="hi", logprobs=20, max_tokens=3, stream=stream)
    assert [len(top) for top in columns["top_logprobs"]] == [20] * 3
    pairs = zip(columns["tokens"], columns["top_logprobs"], strict=True)
    assert [top[token] for token, top in pairs] == [CHOSEN_LOGPROB] * 3


def test_what_sentencepiece_adds_takes_no_room_and_tokens_that_look_alike_are_both_shown(tmp_path):
    script = ScriptedModel(tmp_path, sentencepiece())
    script.say("a", "▁b")
    twins = [script.id("<0x61>"), script.id("a")]
    with serve_in_thread(script.config()) as server:
        text, columns = complete(server, prompt="a b", echo=True, logprob_token_ids=twins, max_tokens=2)
    assert (text, columns["tokens"]) == ("a ba b", ["<s>", " a", " b", "a", " b"])
    assert columns["text_offset"] == [0, 0, 1, 3, 4]
    assert columns["top_logprobs"][3] == {"a": CHOSEN_LOGPROB, f"token_id:{twins[0]}": -2}


@both_ways
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/api/chat"])
def test_a_chats_entries_keep_every_byte(server, script, stream, path):
    script.say(b"\xe6", b"\x88", b"\x91", "ok", step_seconds=0.002)
    body = {"model": "test", "messages": HI, "logprobs": True, "top_logprobs": 3, "stream": stream}
    events = read_events(*server.request("POST", path, body))
    if path == "/api/chat":
        entries = [entry for event in events for entry in event.get("logprobs", ())]
    else:
        parts = [event["choices"][0]["logprobs"] for event in events]
        entries = [entry for part in parts if part for entry in part["content"]]
    assert b"".join(bytes(entry["bytes"]) for entry in entries) == "我ok</s>".encode()
    assert {len({tuple(top["bytes"]) for top in entry["top_logprobs"]}) for entry in entries} == {3}


class Turns:
    """Counts the calls of a function in each turn of the event loop."""

    def __init__(self, monkeypatch, name, *modules):
        self.counts = []
        self._is_over = True
        self._function = getattr(modules[0], name)
        for module in modules:
            monkeypatch.setattr(module, name, self)

    def __call__(self, *arguments):
        if self._is_over:
            self._is_over = False
            self.counts.append(0)
            asyncio.get_running_loop().call_soon(setattr, self, "_is_over", True)
        self.counts[-1] += 1
        return self._function(*arguments)


LARGE = {
    "choices": (
        "/v1/chat/completions",
        {"messages": HI, "n": 32, "max_tokens": 50, "logprobs": True, "top_logprobs": 20},
    ),
    "echo": ("/v1/completions", {"prompt": "a" * 1500, "echo": True, "logprobs": 20, "max_tokens": 1}),
    "streamed echo": ("/v1/completions", {"prompt": "b" * 1500, "echo": True, "logprobs": 20, "stream": True}),
    "prompt_logprobs": ("/v1/completions", {"prompt": "c" * 1500, "prompt_logprobs": 20, "max_tokens": 1}),
    "ollama": (
        "/api/chat",
        {"messages": HI, "logprobs": True, "top_logprobs": 20, "stream": False, "options": {"num_predict": 1400}},
    ),
}


@pytest.mark.parametrize("case", LARGE)
def test_a_large_reply_is_built_in_small_turns_of_the_event_loop(server, script, monkeypatch, case):
    script.say(end="ok")
    written = Turns(monkeypatch, "finite", logprobs, openai_logprobs)
    read = Turns(monkeypatch, "position_logprobs", prompt_scores)
    path, body = LARGE[case]
    read_events(*server.request("POST", path, body | {"model": "test"}))
    assert sum(written.counts) > 25_000
    assert max(written.counts) < 4000
    assert max(read.counts, default=0) <= 128


async def test_long_arrays_are_encoded_exactly_and_leave_the_collector_nothing():
    most_young = 0

    def rows(count):
        nonlocal most_young
        for row in range(count):
            most_young = max(most_young, gc.get_count()[0])
            yield {"row": [row, "\0"]}

    gc.collect()
    gc.disable()
    try:
        pieces = await encode_in_turns({"none": rows(0), "text": "\0", "in": [rows(20_000), rows(1)]})
    finally:
        gc.enable()
    assert most_young < 500
    assert json.loads(b"".join(pieces)) == {"none": [], "text": "\0", "in": [list(rows(20_000)), list(rows(1))]}
