"""Faults that other servers have shipped on one route or another, ruled out on all of ours, streamed and not."""

import json

import pytest

from tests.support.backends.scripted import CONTEXT, TEMPLATE, ScriptedModel
from tests.support.models.toy_tokenizers import BOS, END_OF_TURN, EOS, sentencepiece
from tests.support.servers.server import is_idle, serve_in_thread, wait_until
from tests.support.servers.ways import RefusedError, on

TEMPLATE_TOKENS = 3  # that a chat of one message gains


@pytest.fixture
def say(script):
    return lambda *pieces, **options: script.say(*pieces, step_seconds=0.002, **options)  # so that deltas seldom merge


@pytest.fixture(scope="module")
def llama_2(tmp_path_factory):
    """It has a SentencePiece tokenizer, writes BOS in its template, and runs one sequence at a time."""
    script = ScriptedModel(
        tmp_path_factory.mktemp("llama"), sentencepiece(metaspace=True), "{{ bos_token }}" + TEMPLATE
    )
    with serve_in_thread(script.config(max_num_seqs=1), grpc=True) as server:
        server.script = script
        yield server


@on()
def test_a_character_split_across_tokens_arrives_whole_or_as_one_replacement(way, server, say):
    say(b" \xe9\xb9", b"\xad")
    assert way.ask(server)[:2] == (" 鹭", "stop")
    assert way.ask(server, max_tokens=1)[:2] == (" \ufffd", "length")


@on()
def test_no_part_of_a_stop_string_is_shown_and_what_only_began_like_one_is_released(way, server, say):
    say("ok", " EN", "D", "ED now", end="ok")
    assert way.ask(server, stop=["ENDED"])[:2] == ("ok ", "stop")
    assert way.ask(server, stop=["ENDED"], max_tokens=3)[:2] == ("ok END", "length")
    say("ok", " EN", "D", "ING")
    assert way.ask(server, stop=["ENDED"])[:2] == ("ok ENDING", "stop")
    say("ok", " EN", "D")
    assert way.ask(server, stop=["ENDED"])[:2] == ("ok END", "stop")
    say("yes", "##", "#no")
    assert way.ask(server, stop=["###"])[:2] == ("yes", "stop")


@on()
def test_an_answer_keeps_its_leading_spaces_and_its_prompt_has_one_bos(way, llama_2, submitted):
    llama_2.script.say("▁▁▁▁", "pass")
    assert way.ask(llama_2, "for x in y:\n").text == "    pass"
    way.ask(llama_2, "a" if way.is_chat else "<s><|user|>a</s><|assistant|>")
    assert [(message.prompt[0], message.prompt.count(BOS)) for message in submitted] == [(BOS, 1)] * 2


@on()
def test_the_prompt_counts_in_full_after_a_cache_hit(way, server):
    prompt = str(way).ljust(200 - TEMPLATE_TOKENS * way.is_chat, "x")
    assert way.ask(server, prompt).prompt_tokens == 200
    computed = server.llm.stats.computed_tokens
    assert way.ask(server, prompt).prompt_tokens == 200
    assert server.llm.stats.computed_tokens - computed < 10


@on()
def test_a_client_that_leaves_is_dropped_whether_it_runs_or_waits(way, llama_2):
    def load():
        return llama_2.llm.stats.running, llama_2.llm.stats.waiting

    llama_2.script.say(end="pass", step_seconds=0.01)
    with way.start(llama_2, max_tokens=8000):
        wait_until(lambda: load() == (1, 0))
        with way.start(llama_2, max_tokens=8000):
            wait_until(lambda: load() == (1, 1))
        wait_until(lambda: load() == (1, 0))
    wait_until(lambda: is_idle(llama_2.llm))


@on()
def test_a_prompt_past_the_context_is_refused_with_both_lengths_and_never_cut(way, server):
    with pytest.raises(RefusedError, match=f"maximum context length is {CONTEXT} .* {CONTEXT + 150} tokens"):
        way.ask(server, "x" * (CONTEXT + 150 - TEMPLATE_TOKENS * way.is_chat))


@on("openai", "responses", "anthropic", "ollama", "triton")
def test_a_seed_reaches_the_engine(way, server, submitted):
    way.ask(server, seed=11, temperature=1)
    assert (submitted[0].params.seed, submitted[0].params.temperature) == (11, 1)


@on()
def test_the_end_id_of_generation_config_stops_the_model_too(way, server, say):
    say("ok", END_OF_TURN, end="yes")
    assert way.ask(server, max_tokens=4)[:2] == ("ok", "stop")


@on("openai", "responses", "anthropic", "triton")
def test_ignore_eos_disables_every_end_id(way, server, say):
    say("ok", END_OF_TURN, EOS, end="yes")
    assert way.ask(server, max_tokens=4, ignore_eos=True)[:2] == ("okyes", "length")


@on()
def test_null_means_absent(way, server):
    assert way.ask(server, **dict.fromkeys(["temperature", "max_tokens", "stop", "seed", "tools"])).text == "ok"


@on("chat")
@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_text_parts_are_joined_by_newlines_in_any_role_and_an_image_is_refused(way, server, submitted, role):
    parts, last = [{"type": "text", "text": "2+"}, {"type": "text", "text": "2?"}], {"role": "user", "content": "So?"}
    way.ask(server, [{"role": role, "content": parts}, last])
    assert "2+\n2?" in server.llm.get_tokenizer().decode(submitted[0].prompt)
    with pytest.raises(RefusedError, match="image_url"):
        way.ask(server, [{"role": role, "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}, last])


@on("openai", "responses", "anthropic", "ollama", "triton")
def test_a_schema_leaves_no_room_to_run_on_in_whitespace(way, server, say):
    say(end="\n")
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
    answer = way.ask(server, schema=schema | {"type": "object"}, max_tokens=50)
    assert (json.loads(answer.text), answer.finish_reason) == ({"ok": False}, "stop")


@on()
def test_an_empty_prompt_never_reaches_the_engine_and_a_stream_goes_on(way, server, script, submitted):
    script.say_for_ever()
    empty = [] if way.is_chat else ""
    with server.client.completions.create(model="test", prompt="hi", max_tokens=8000, stream=True) as stream:
        next(stream)
        if way.route.startswith("ollama"):
            assert way.ask(server, empty).finish_reason == "load"
        else:
            with pytest.raises(RefusedError, match="at least one"):
                way.ask(server, empty)
        script.say(end="yes")
        assert len(submitted) == 1 and any("yes" in chunk.choices[0].text for chunk in stream)


@on("openai", "responses", "anthropic", "fastchat", streams=[False])
@pytest.mark.parametrize("field", [{"lora": [{"id": 0, "scale": 1.0}]}, {"lora_path": "sql"}], ids=str)
def test_another_servers_way_to_choose_an_adapter_is_not_answered_by_the_base(way, server, field):
    with pytest.raises(RefusedError, match=f"{next(iter(field))} is not supported"):
        way.ask(server, **field)
