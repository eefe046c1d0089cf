import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import psutil
import pydantic
import pytest

from tests.support.backends.scripted import ScriptedModel
from tests.support.servers.server import is_idle, serve_in_thread, wait_until

HI = [{"role": "user", "content": "hi"}]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def chat(server, messages=HI, **fields):
    return server.client.chat.completions.create(model="test", messages=messages, extra_body=fields)


FLAG = record(ok={"type": "boolean"})
OPEN_FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
TAG = {"structures": [{"begin": "<f=flag>", "schema": FLAG, "end": "</f>"}], "triggers": ["<f="]}


@pytest.mark.parametrize(
    ("fields", "said", "allowed"),
    [
        ({"response_format": json_schema(FLAG)}, '{"ok": tXXX} and so on', '{"ok": true}'),
        ({"response_format": {"type": "json_object"}}, "X} and so on", "{}"),
        ({"response_format": {"type": "json_object"}, "guided_json": FLAG}, "{}", '{"ok": false}'),
        ({"response_format": {"type": "structural_tag", **TAG}}, "So <f=", 'So <f=flag>{"ok": false}</f>'),
        ({"structured_outputs": {"json": json.dumps(FLAG)}}, "", '{"ok": false}'),
        ({"structured_outputs": {"json": FLAG, "whitespace_pattern": r"\n"}}, '{\n"ok":true}', '{\n"ok":true}'),
        ({"structured_outputs": {"choice": ["a", "a/b", '"鹭"']}}, '"no', '"鹭"'),
        ({"structured_outputs": {"regex": r"\d{2}/\d"}}, "4x-2", "40/2"),
        ({"structured_outputs": {"grammar": 'root ::= "a" [x-z]'}}, "by", "ay"),
        ({"structured_outputs": {"grammar": 'start: "a" /[x-z]/'}}, "by", "ay"),
        ({"structured_outputs": {"grammar": '?start: x\nx: "a" /[x-z]/'}}, "by", "ay"),
        ({"structured_outputs": {"grammar": 'root ::= start\nstart ::= "start" [x-z]'}}, "", "startx"),
        ({"guided_json": OPEN_FLAG}, '{"ok": true, "more": 1}', '{"ok": true}'),
        (
            {"structured_outputs": {"json": OPEN_FLAG, "disable_additional_properties": True}},
            '{"x": 1}',
            '{"ok": false}',
        ),
        ({"response_format": json_schema(FLAG), "guided_whitespace_pattern": r"\n"}, '{\n"ok":true}', '{\n"ok":true}'),
        ({"guided_json": FLAG | {"x-guidance": {"whitespace_flexible": False}}}, "", '{"ok":false}'),
        ({"structural_tag": json.dumps(TAG)}, "So <f=", 'So <f=flag>{"ok": false}</f>'),
        ({"guided_choice": ["a", "ab"]}, "abc", "ab"),
        ({"guided_grammar": 'root ::= "a"', "ignore_eos": True, "min_tokens": 3}, "bbb", "a"),
    ],
)
def test_the_output_follows_the_model_only_where_the_constraint_allows(server, script, fields, said, allowed):
    script.spell_out(said)
    (choice,) = chat(server, **fields).choices
    assert (choice.message.content, choice.finish_reason) == (allowed, "stop")
    chunks = server.client.completions.create(model="test", prompt="hi", max_tokens=99, stream=True, extra_body=fields)
    assert "".join(chunk.choices[0].text for chunk in chunks) == allowed


def test_a_model_that_loves_newlines_cannot_run_on_in_whitespace(server, script):
    (choice,) = chat(server, response_format=json_schema(FLAG), logit_bias={script.id("\n"): 100}).choices
    assert (json.loads(choice.message.content), choice.finish_reason) == ({"ok": False}, "stop")


@pytest.mark.parametrize(
    ("fields", "opening", "text"),
    [
        ({"guided_json": {"type": "integer"}}, "7", "7" * 40),
        ({"guided_json": {"type": "array", "items": {"type": "number"}, "maxItems": 1}}, "[0.", f"[0.{'7' * 40}"),
        ({"guided_json": {"type": "string"}}, '"', '"' + "7" * 59),
        ({"guided_json": {"type": "string", "pattern": "^[0-9]{50,}$"}}, '"', '"' + "7" * 59),
        ({"guided_regex": "[0-9]+"}, "7", "7" * 60),
    ],
    ids=["integer", "fraction", "string", "pattern", "regex"],
)
def test_a_json_number_ends_after_forty_digits_and_other_digits_go_on(server, script, fields, opening, text):
    script.say(*opening, end="7")
    (choice,) = chat(server, max_tokens=60, **fields).choices
    assert (choice.message.content.rstrip("]"), choice.finish_reason) == (text, "stop" if len(text) < 60 else "length")


@pytest.mark.parametrize("logprobs", [False, True])
def test_forced_tokens_take_no_steps_of_their_own(server, logprobs):
    wait_until(lambda: is_idle(server.llm))
    before = server.llm.stats.steps
    reply = chat(server, guided_regex="The answer is: [xy], for sure", logprobs=logprobs)
    assert reply.choices[0].message.content == "The answer is: x, for sure"
    assert reply.usage.completion_tokens == 27 and server.llm.stats.steps - before <= 3
    if logprobs:
        assert "".join(entry.token for entry in reply.choices[0].logprobs.content) == "The answer is: x, for sure</s>"


@pytest.mark.parametrize(
    ("fields", "text", "reason"), [({"max_tokens": 4}, "abcd", "length"), ({"stop": "c"}, "ab", "stop")]
)
def test_limits_hold_within_forced_tokens(server, fields, text, reason):
    reply = chat(server, guided_choice=["abcdefgh"], n=2, **fields)
    assert [(choice.message.content, choice.finish_reason) for choice in reply.choices] == [(text, reason)] * 2


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("response_format", json_schema({"type": "thing"}), "thing"),
        ("response_format", json_schema({"$ref": "#/$defs/missing"}), "missing"),
        ("response_format", json_schema({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        ("structured_outputs", {"json": {"type": "array", "uniqueItems": True}, "strict": True}, "uniqueItems"),
        ("response_format", json_schema({"enum": list(range(100_000))}), "the limit is"),
        ("response_format", {"type": "structural_tag"}, "structures"),
        ("guided_json", "{", "line 1"),
        ("guided_json", "[]", "JSON object"),
        ("guided_regex", "a(", "regex"),
        ("guided_choice", ["\ud800"], "surrogate"),
        ("structured_outputs", {"grammar": "root ::= missing"}, "missing"),
    ],
)
def test_a_bad_or_huge_constraint_is_a_400_that_says_why(server, field, value, words):
    status, reply = server.post("/v1/chat/completions", {"messages": HI, "stream": True, field: value})
    assert (status, reply["error"]["param"]) == (400, field) and words in reply["error"]["message"]


def test_a_grammar_that_fails_in_the_engine_fails_alone(server):
    with pytest.raises(openai.BadRequestError, match="no_such_token") as caught:
        chat(server, guided_grammar="start: <|no_such_token|>", n=2)
    assert caught.value.param == "guided_grammar"
    assert chat(server).choices[0].message.content == "ok"
    wait_until(lambda: is_idle(server.llm))


def test_a_schema_that_proves_too_complex_while_it_runs_is_a_400(server):
    schema = {"type": "object", "properties": {f"p{number}": {"type": "string"} for number in range(1500)}}
    with pytest.raises(openai.BadRequestError, match="4,096 of its rules are open at one place: give it fewer"):
        chat(server, guided_json=schema, max_tokens=8)


def test_llguidance_is_loaded_only_for_a_constraint(tmp_path):
    with serve_in_thread(ScriptedModel(tmp_path).config()) as server:
        engine = psutil.Process(server.llm._process.pid)
        for fields in ({}, {"guided_regex": "a"}):
            chat(server, **fields)
            assert any("llguidance" in region.path for region in engine.memory_maps()) == bool(fields)


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    age: int


class Owner(pydantic.BaseModel):
    name: str
    pet: Pet


def test_the_clients_parse_helper_gives_its_model(real_server):
    messages = [{"role": "user", "content": "Ada has a dog that is 3 years old. Give this as JSON."}]
    reply = real_server.client.chat.completions.parse(
        model="test", messages=messages, response_format=Owner, temperature=0
    )
    assert reply.choices[0].message.parsed == Owner(name="Ada", pet=Pet(kind="dog", age=3))


def test_a_constrained_answer_is_the_same_alone_under_load_and_with_logprobs(real_server):
    def answer(seed, logprobs=True):
        schema = json_schema(record(city=SHORT, population=COUNT))
        return chat(real_server, response_format=schema, seed=seed, logprobs=logprobs).choices[0]

    alone = answer(0)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, [1, 2, 3, 0, 4, 5, 6, 7]))[3] == alone
    assert answer(0, logprobs=False).message == alone.message


SHORT, COUNT = {"type": "string", "maxLength": 40}, {"type": "integer", "minimum": 0, "maximum": 1000}
SCHEMAS = {
    "a yes or no": FLAG,
    "a person": record(name={"type": "string"}, age={"type": "integer"}),
    "a sentiment": record(
        label={"enum": ["positive", "negative"]}, score={"type": "number", "minimum": 0, "maximum": 1}
    ),
    "three colours": {"type": "array", "items": SHORT, "minItems": 1, "maxItems": 3},
    "a meeting": record(title=SHORT, day={"type": "string", "format": "date"}, room={"type": ["integer", "null"]}),
    "an order": record(items={"type": "array", "items": record(name=SHORT, count=COUNT), "maxItems": 2}),
    "a product code": record(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"}),
    "an address": record(city=SHORT, street=SHORT) | {"required": ["city"]},
    "a shape": {"anyOf": [record(kind={"const": "circle"}, radius=COUNT), record(kind={"const": "box"}, side=COUNT)]},
    "a pet's owner": Owner.model_json_schema(),
    "a point": {"type": "array", "prefixItems": [{"type": "number"}] * 2, "items": False, "minItems": 2},
    "a city, in Chinese": record(城市=SHORT, 天气={"enum": ["晴", "多云", "雨"]}),
}


@pytest.mark.parametrize("runs", [len(SCHEMAS), pytest.param(200, marks=pytest.mark.full)])
def test_seeded_runs_over_ordinary_schemas_all_validate(real_server, runs):
    def run(seed):
        subject, schema = list(SCHEMAS.items())[seed % len(SCHEMAS)]
        messages = [{"role": "user", "content": f"Give {subject} as short JSON."}]
        reply = chat(real_server, messages, response_format=json_schema(schema), seed=seed, max_tokens=1000)
        assert reply.choices[0].finish_reason == "stop", (subject, seed, reply.choices[0].message.content)
        text = reply.choices[0].message.content
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
        return text

    with ThreadPoolExecutor(24) as pool:
        assert len(set(pool.map(run, range(runs)))) > runs * 0.7
