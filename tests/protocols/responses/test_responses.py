"""POST /v1/responses, through the openai client."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from headrace.protocols.responses import history, store
from tests.support.backends.scripted import CONTEXT
from tests.support.servers.server import serve_in_thread
from tests.support.servers.ways import read_events

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
both_modes = pytest.mark.parametrize("stream", [False, True])


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def create(server, stream=False, **fields):
    fields = {"model": "test", "input": "hi"} | fields
    if not stream:
        return Response.model_validate(server.client.responses.create(**fields).to_dict())
    with server.client.responses.stream(**fields) as events:
        *_, last = events
    return last.response


@both_modes
@pytest.mark.parametrize("memory", ["items", "previous_response_id", "item_reference"])
def test_a_thought_a_text_and_a_call_come_as_items_and_go_back_as_they_were_written(model, stream, memory):
    written = f"<think>Hm é</think>Looking.{call('weather', city='Oslo')}"
    model.script.spell_out(written)
    first = create(model, stream, tools=[WEATHER], instructions="Old rules")
    thought, _, asked = first.output
    assert (thought.content[0].text, first.output_text, asked.arguments) == ("Hm é", "Looking.", '{"city": "Oslo"}')
    assert (first.status, first.usage.output_tokens_details.reasoning_tokens) == ("completed", len("Hm é".encode()))

    question = {"role": "user", "content": "hi"}
    result = {"type": "function_call_output", "call_id": asked.call_id, "output": "Rain"}
    fields = {
        "items": {"input": [question, *(item.to_dict() for item in first.output), result]},
        "previous_response_id": {"input": [result], "previous_response_id": first.id},
        "item_reference": {"input": [question, *({"type": memory, "id": item.id} for item in first.output), result]},
    }
    create(model, stream, tools=[WEATHER], **fields[memory])
    assert model.prompt().endswith(f"<|user|>hi</s><|assistant|>{written}</s><|user|>Result: Rain</s><|assistant|>")
    assert "Old rules" not in model.prompt()


def test_every_event_has_the_clients_type_and_the_deltas_add_up_to_their_items(model):
    model.script.spell_out(f"<think>Hm</think>So.{call('weather', city='Oslo')}\n{call('patch', input='+ é')}")
    body = {"input": "hi", "stream": True, "tools": [WEATHER, PATCH]}
    events = [EVENT.validate_python(event) for event in read_events(*model.request("POST", "/v1/responses", body))]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    output = events[-1].response.output
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    deltas = [event for event in events if event.type.endswith(".delta")]
    texts = ["".join(event.delta for event in deltas if event.item_id == item.id) for item in output]
    assert texts == ["Hm", "So.", '{"city": "Oslo"}', "+ é"]


@both_modes
def test_what_is_cut_off_is_incomplete_and_can_be_continued(model, stream):
    written = call("weather", city="Oslo")
    model.script.spell_out(written)
    response = create(model, stream, tools=[WEATHER], max_output_tokens=written.index("slo"))
    (item,) = response.output
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (item.status, item.arguments) == ("incomplete", '{"city": "O')
    model.script.say(end="ok")
    sequel = create(model, stream, previous_response_id=response.id, max_output_tokens=2)
    assert (sequel.output_text, sequel.output[0].status) == ("okok", "incomplete")


def test_a_typed_result(model):
    class Verdict(pydantic.BaseModel):
        fine: bool

    assert model.client.responses.parse(model="test", input="hi", text_format=Verdict).output_parsed.fine is False
    with model.client.responses.stream(model="test", input="hi", text_format=Verdict) as events:
        assert events.get_final_response().output_parsed.fine is False


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "now"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "now"}]},
    ],
)
def test_tool_choice_is_honoured(model, choice):
    tools = [WEATHER | {"name": "a"}, WEATHER | {"name": "now", "parameters": None}]
    response = create(model, tools=tools, tool_choice=choice, parallel_tool_calls=False, max_output_tokens=200)
    assert [item.name for item in response.output] == ["now"]


@both_modes
def test_what_codex_sends_is_cached_from_the_second_turn(model, stream):
    tools = [
        {"type": "web_search"},
        PATCH,
        {"type": "namespace", "name": "maps", "description": "", "tools": [WEATHER]},
    ]
    items = [
        {"role": role, "content": [{"type": "input_text", "text": "Go"}]} for role in ("developer", "user", "user")
    ]
    computed = 0
    seen = []
    for written in (call("patch", input="+ a\n"), call("maps__weather", city="Oslo"), "Done."):
        model.script.spell_out(written)
        response = create(
            model,
            stream,
            instructions=f"You write code. {stream}",
            input=items,
            tools=tools,
            store=False,
            include=["reasoning.encrypted_content"],
            prompt_cache_key="thread",
            extra_body={"client_metadata": {"a": "b"}},
        )
        assert response.usage.input_tokens_details.cached_tokens >= computed
        computed = response.usage.total_tokens - 1
        (item,) = (each.to_dict() for each in response.output)
        seen.append([item.get(key) for key in ("type", "namespace", "name", "input")])
        items = [*items, item, {"type": f"{item['type']}_output", "call_id": item.get("call_id"), "output": [IMAGE]}]
    assert seen[:2] == [["custom_tool_call", None, "patch", "+ a\n"], ["function_call", "maps", "weather", None]]
    assert [model.prompt().count(words) for words in ("[image left out", "start: X", "web_search")] == [2, 1, 0]


def test_an_image_or_a_foreign_item_is_refused_only_where_it_is_what_is_asked_about(model):
    search = {"type": "web_search_call", "status": "completed"}
    picture = {"role": "user", "content": [IMAGE]}
    create(model, input=[picture, search, {"role": "user", "content": "So?"}])
    assert "[image left out" in model.prompt()
    for item, words in ((picture, r"input\[0\].content\[0\] is of type 'input_image'"), (search, "web_search_call")):
        with pytest.raises(openai.BadRequestError, match=words):
            create(model, input=[item])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": 5}}}}, "text.format"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"tool_choice": {"type": "web_search_preview"}}, "tool_choice"),
        ({"input": "x" * CONTEXT}, "input"),
        ({"input": "x" * CONTEXT, "truncation": "auto"}, "truncation"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(model, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        model.client.responses.create(**{"model": "test", "input": "hi", "stream": True} | fields)
    assert refusal.value.param == param


def test_a_response_can_be_read_until_it_is_deleted_and_its_sequel_outlives_it(model):
    responses = model.client.responses
    first = responses.create(model="test", input="one", metadata={"a": "b"})
    second = responses.create(model="test", input="two", previous_response_id=first.id)
    assert responses.retrieve(first.id) == first
    responses.delete(first.id)
    responses.create(model="test", input="three", previous_response_id=second.id)
    assert model.prompt() == "<|user|>one</s><|assistant|>ok</s><|user|>two</s><|assistant|>ok</s>" + (
        "<|user|>three</s><|assistant|>"
    )
    for gone in (first.id, responses.create(model="test", input="hi", store=False).id):
        for ask in (responses.retrieve, responses.delete, lambda gone: create(model, previous_response_id=gone)):
            with pytest.raises(openai.NotFoundError, match=gone):
                ask(gone)


def test_references_cannot_multiply_a_request_past_the_limit_on_its_body(model, monkeypatch):
    monkeypatch.setattr(history, "MAX_BODY_BYTES", 1000)
    reference = {"type": "item_reference", "id": create(model).output[0].id}
    with pytest.raises(openai.BadRequestError, match="stored history"):
        create(model, input=[reference] * 100)


def test_a_tenant_can_neither_read_nor_flush_anothers_responses(script, monkeypatch):
    monkeypatch.setattr(store, "MAX_STORED_BYTES", 10_000)
    with serve_in_thread(script.config(), ["operator", "other"]) as server:
        operator, other = (server.client.with_options(api_key=key).responses for key in ("operator", "other"))
        kept = other.create(model="test", input="secret")
        for ask in (
            lambda: operator.retrieve(kept.id),
            lambda: operator.delete(kept.id),
            lambda: operator.create(model="test", input="hi", previous_response_id=kept.id),
            lambda: operator.create(model="test", input=[{"type": "item_reference", "id": kept.output[0].id}]),
        ):
            with pytest.raises(openai.NotFoundError):
                ask()
        flood = [operator.create(model="test", input="x" * 3000) for _ in range(3)]
        with pytest.raises(openai.NotFoundError):
            operator.retrieve(flood[0].id)
        assert [operator.retrieve(flood[1].id), other.retrieve(kept.id)] == [flood[1], kept]


def test_a_header_says_that_a_custom_tools_grammar_is_not_enforced(model):
    reply = model.client.responses.with_raw_response.create(model="test", input="hi", tools=[PATCH])
    assert reply.headers["x-headrace-unenforced"] == "format"
