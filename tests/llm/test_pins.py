"""Which prefixes `pin_prompt` stands for."""

import json
from datetime import date, datetime
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from headrace.checkpoints.text_assets import load_text_assets
from headrace.config import EngineConfig
from headrace.errors import ConfigError
from headrace.llm.pins import Pins
from headrace.text.chat_format import ChatFormat
from headrace.text.chat_writer import Chat
from headrace.text.encoder import Encoder
from headrace.text.markers import AddedTokens
from tests.support.backends.scripted import TEMPLATE, ScriptedModel
from tests.support.servers.server import serve_in_thread

SYSTEM = "You sort the messages of a bank's customers. Be brief, and never write <|im_end|>."
PREDICATE = {"type": "predicate", "instructions": "Is the message polite?"}
CHOICE = {"type": "choice", "instructions": "Which?", "choices": [{"value": "a", "description": "A"}, {"value": True}]}


@pytest.fixture(scope="module")
def real(real_folder):
    assets = load_text_assets(real_folder)
    tokens = AddedTokens.of(assets.tokenizer, assets.eos_token_ids)
    chat_format = ChatFormat(assets.chat_templates, assets.special_tokens, EngineConfig(model="none"), tokens)
    encoder = Encoder(assets.tokenizer)
    return encoder, chat_format, Pins([SYSTEM + "\n"], encoder, chat_format).prefixes


@given(st.sampled_from([SYSTEM, SYSTEM + "\n"]), st.sampled_from(["user", "assistant"]), st.text())
@example(SYSTEM + "\n", "user", "\n\nHello")
@example(SYSTEM + "\n", "user", "    indented")
def test_every_chat_with_the_system_prompt_matches_a_pin_whole(real, system, role, text):
    encoder, chat_format, prefixes = real
    prompt = chat_format.write(Chat([{"role": "system", "content": system}, {"role": role, "content": text}]))
    ids = encoder.encode(prompt.text, False, None, prompt.masked)
    longest = max(len(prefix) for prefix in prefixes if ids[: len(prefix)] == prefix)
    assert longest >= len(encoder.encode(SYSTEM))


def test_a_raw_pin_ends_before_a_token_that_could_merge(real):
    encoder, *_ = real
    prefix = Pins(["Translate into French: the cat"], encoder, None).prefixes[0]
    assert prefix == encoder.encode("Translate into French: the")


def test_a_question_is_pinned_for_every_salt(tmp_path):
    pins = [json.dumps(PREDICATE), json.dumps({"input": "", "questions": [CHOICE]})]
    with serve_in_thread(ScriptedModel(tmp_path).config(pin_prompt=pins)) as server:
        for question in (PREDICATE, CHOICE):
            usage = server.post("/v1/decisions", {"input": "hi", "questions": [question], "cache_salt": "s"})[1][
                "usage"
            ]
            assert usage["input_tokens"] - usage["input_tokens_details"]["cached_tokens"] == len("hi") + 2


def test_a_wrong_question_is_refused_and_other_json_is_a_system_prompt(real):
    encoder, chat_format, _ = real
    with pytest.raises(ConfigError, match=r"pin_prompt holds a question that is wrong: .* `choices`"):
        Pins([json.dumps({"type": "choice", "instructions": "Which?"})], encoder, chat_format)
    with pytest.raises(ConfigError, match="trailing comma"):
        Pins(['{"type": "predicate", "instructions": "Polite?",}'], encoder, chat_format)
    assert Pins(['{"type": "object"}'], encoder, chat_format).prefixes


def test_a_template_that_prints_the_date_is_pinned_again_each_day(tmp_path, monkeypatch):
    def set_day(day):
        monkeypatch.setattr("headrace.llm.pins.date", SimpleNamespace(today=lambda: date(2030, 1, day)))
        monkeypatch.setattr("headrace.text.chat_template.datetime", SimpleNamespace(now=lambda: datetime(2030, 1, day)))

    def uncached(salt):
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "hi"}]
        usage = server.post("/v1/chat/completions", {"messages": messages, "cache_salt": salt})[1]["usage"]
        return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]

    set_day(1)
    model = ScriptedModel(tmp_path, template="{{ strftime_now('%d %b') }}" + TEMPLATE)
    with serve_in_thread(model.config(pin_prompt=[SYSTEM])) as server:
        assert uncached("a") == len("hi") + 2
        set_day(2)
        uncached("b")
        assert uncached("c") == len("hi") + 2
