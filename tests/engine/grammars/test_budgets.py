"""No constraint can end the server, hold up others, or make the engine's loop or its memory grow without bound."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from headrace.engine.grammars.build import build_grammar
from headrace.engine.grammars.compiled import CompiledGrammar, GrammarCache, GrammarKey, LargeGrammars
from headrace.engine.grammars.first_bytes import FirstBytes
from headrace.engine.grammars.lanes import FairQueue, Job
from headrace.engine.grammars.matcher import MAX_FORCED_BYTES, Allowance, Matcher
from headrace.engine.grammars.parser import TokenizerSpec, compile_parser, load_tokenizer
from headrace.engine.grammars.source import GrammarSource
from headrace.limits import MAX_TOOLS
from headrace.tenants import CacheScope
from tests.support.backends.scripted import TEMPLATE, ScriptedModel
from tests.support.models.toy_tokenizers import EOS, byte_level, sentencepiece
from tests.support.servers.server import is_idle, serve_in_thread, wait_until

CHAINED_DEFINITIONS = {
    "$ref": "#/$defs/0",
    "$defs": {str(n): {"properties": {"a": {"$ref": f"#/$defs/{n + 1}"}}} for n in range(1000)} | {"1000": {}},
}
CHAINED_RULES = "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(4000)) + 'r4000: "a"'


def slow_schema(seed):
    return {"type": "object", "patternProperties": {f"^k{seed}_{n}_[a-z]+$": {"type": "null"} for n in range(2000)}}


def complete(server, **fields):
    return server.post("/v1/completions", {"prompt": "hi", **fields})


def text_of(reply):
    return reply[1]["choices"][0]["text"]


def trials(server):
    """The processes that are trying a grammar: the engine's grandchildren."""
    engine = psutil.Process(server.llm._process.pid)
    return [trial for runner in engine.children() for trial in runner.children()]


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": CHAINED_DEFINITIONS},
        {"guided_grammar": CHAINED_RULES},
        {"guided_grammar": "root ::= " + "(" * 20_000 + '"a"' + ")" * 20_000},
    ],
    ids=["definitions", "rules", "GBNF"],
)
def test_a_deep_constraint_is_a_400_and_the_engine_lives(server, fields):
    engine = server.llm._process.pid
    status, reply = complete(server, **fields)
    assert (status, "nested too deeply" in reply["error"]["message"]) == (400, True), reply
    assert (text_of(complete(server, guided_regex="a")), server.llm._process.pid) == ("a", engine)


def test_slow_schemas_hold_up_no_other_and_end_when_their_clients_leave(server):
    clients = [
        server.post_without_reading("/v1/completions", {"prompt": "hi", "guided_json": slow_schema(seed)})
        for seed in range(6)
    ]
    wait_until(lambda: len(server.llm._dispatcher.mailboxes) == 6 and trials(server))
    assert text_of(complete(server, guided_regex="passes")) == "passes"
    assert len(server.llm._dispatcher.mailboxes) == 6
    for client in clients:
        client.close()
    wait_until(lambda: is_idle(server.llm) and not trials(server), seconds=10)  # running them out would take 18


@pytest.mark.full
def test_compiling_has_a_budget_of_time(server):
    status, reply = complete(server, guided_json=slow_schema(0))
    assert (status, "compiling it takes over" in reply["error"]["message"]) == (400, True), reply


def test_many_requests_with_one_new_grammar_all_get_it(server):
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda _: complete(server, guided_choice=["together"]), range(8))
        assert [text_of(reply) for reply in replies] == ["together"] * 8


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_regex": "a{1000000}"},
        {"guided_grammar": "start: /[ab]/ A~10000\nA: /a{10000}/"},
        {"guided_grammar": 'start: /[ab]/ "a"~1000000'},
    ],
)
def test_endless_forced_text_is_written_as_far_as_it_is_asked_for(server, fields):
    _, reply = complete(server, n=8, max_tokens=300, **fields)
    assert {choice["text"] for choice in reply["choices"]} == {"a" * 300}


def test_the_most_tools_that_a_request_may_have_can_be_required(tmp_path):
    parameters = {"properties": {"city": {"type": "string", "description": "Where. " * 20}}}
    tools = [{"type": "function", "function": {"name": f"f{n}", "parameters": parameters}} for n in range(MAX_TOOLS)]
    names_only = "{# <tool_call> #}{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    script = ScriptedModel(tmp_path, template=names_only + TEMPLATE)
    script.spell_out('<tool_call>{"name": "f1000", "arguments": {"city": "Rome", "mood": 1}}')
    body = {"messages": [{"role": "user", "content": "hi"}], "tools": tools, "tool_choice": "required"}
    with serve_in_thread(script.config()) as server:
        status, reply = server.post("/v1/chat/completions", body | {"max_tokens": 99})
    assert status == 200, reply
    call = reply["choices"][0]["message"]["tool_calls"][0]["function"]
    assert (call["name"], json.loads(call["arguments"])) == ("f1000", {"city": "Rome"})


def matcher(kind, text, toy=None):
    toy = toy or byte_level()
    tokenizer = load_tokenizer(TokenizerSpec(toy.to_str(), toy.get_vocab_size(), [EOS], {}))
    source = GrammarSource(kind, text)
    return Matcher(source, compile_parser(tokenizer, build_grammar(source, {}).text), tokenizer, FirstBytes(tokenizer))


def test_looking_ahead_takes_a_bounded_number_of_masks_and_choices_share_the_first_look():
    masks = []
    start = matcher("regex", "a{100000}").for_request(Allowance(on_use=lambda *use: masks.append(use)))
    assert len(start.forced_tokens()) == MAX_FORCED_BYTES
    assert all(start.copy().forced_tokens() for _ in range(128))
    assert len(masks) == MAX_FORCED_BYTES + 1


@pytest.mark.parametrize("toy", [byte_level(), sentencepiece(), sentencepiece(metaspace=True)])
@pytest.mark.parametrize("text", ["pass a 鹭 b", "a </s> b"])
def test_forced_tokens_spell_the_forced_text_and_are_never_markers(toy, text):
    grammar = matcher("choice", json.dumps([text]), toy)
    forced = grammar.forced_tokens()
    assert forced and EOS not in forced
    assert text.encode().startswith(grammar._tokenizer.decode_bytes(forced))


def test_a_request_whose_grammar_is_too_slow_fails_in_all_its_choices():
    allowance = Allowance()
    start = matcher("regex", "[a-z]+").for_request(allowance)
    choices = [start.copy(), start.copy()]
    allowance.spend(5, failed=False)
    assert all("over 10 ms for each token" in choice.error for choice in choices)


def test_guesses_that_use_up_their_time_cost_the_request_none_of_its_own(monkeypatch):
    allowance = Allowance()
    grammar = matcher("regex", "[a-z]+").for_request(allowance)
    monkeypatch.setattr(time, "thread_time", itertools.count().__next__)  # each use takes a second
    grammar.scout().allowed()
    assert grammar.scout().error
    assert grammar.error is None and allowance.seconds == Allowance().seconds


def key(tenant="", text="a"):
    return GrammarKey(CacheScope(tenant), GrammarSource("regex", text))


def test_the_cache_is_bounded_in_bytes_and_kept_apart_by_tenant():
    cache = GrammarCache(max_bytes=10 << 20)
    grammars = [CompiledGrammar(key("a", text), None, 3 << 20) for text in "wxyz"]
    for grammar in grammars:
        cache.keep(grammar)
    assert [cache.get(key("a", text)) for text in "wxyz"] == [None, *grammars[1:]]
    assert cache.get(key("b", "z")) is None
    cache.record_use(grammars[3], seconds=0.005, failed=False)  # its lexer may have grown by 2 MiB
    assert [cache.get(key("a", text)) for text in "xyz"] == [None, *grammars[2:]]
    cache.record_use(grammars[2], seconds=0, failed=True)
    assert cache.get(key("a", "y")) is None


def test_a_tenants_large_grammars_have_a_bound_that_frees_itself_and_spares_small_ones():
    large = LargeGrammars(max_bytes=100 << 20)

    def admitted(tenant, mebibytes):
        grammar = CompiledGrammar(key(tenant), None, mebibytes << 20)
        return grammar if large.admit(grammar) else None

    held = [admitted("a", 50), admitted("a", 50)]
    assert all(held) and not admitted("a", 10)
    assert admitted("a", 2) and admitted("b", 100)
    held.pop()
    assert admitted("a", 50)


def test_tenants_take_turns_and_a_short_constraint_passes_its_tenants_long_ones():
    queue = FairQueue()
    jobs = [Job(key(*each)) for each in [("a", "long"), ("a", "longer"), ("a", "x"), ("b", "longest"), ("c", "gone")]]
    for job in jobs:
        queue.put(job)
    queue.discard(jobs[4])
    assert [queue.take().key.source.text for _ in range(4)] == ["x", "longest", "long", "longer"]
