"""Each protocol takes the spellings that the server it replaces takes."""

import json
import math

import pydantic
import pytest

from tests.support.servers.ways import RefusedError, on, read_events

SPELLINGS = [1, 1.0, True, "1", "1.0", " 1 ", "+1", "01", "1_0", ".5", "1.", "5e-1", "yes", "Off", "true", 1.5, "", "x"]


@pytest.mark.parametrize(("field", "kind"), [("top_k", int), ("temperature", float), ("ignore_eos", bool)])
def test_a_value_means_what_it_does_to_pydantic(server, submitted, field, kind):
    for spelling in SPELLINGS:
        try:
            expected = pydantic.TypeAdapter(kind).validate_python(spelling)
        except pydantic.ValidationError:
            expected = "refused"
        if (field, expected) == ("temperature", 10):
            expected = "refused"  # for its range
        status, _ = server.post("/v1/completions", {"prompt": "hi", "max_tokens": 1, field: spelling})
        assert (getattr(submitted[-1].params, field) if status == 200 else "refused") == expected, spelling


@on("openai", "fastchat")
def test_numbers_may_come_as_floats_or_as_text(way, server, script, submitted):
    script.say(end="ok")
    for limit in (4.0, "4"):
        assert way.ask(server, max_tokens=limit, top_k=20.0, temperature="0.5", best_of="1").text == "ok" * 4
    assert (submitted[0].params.top_k, submitted[0].params.temperature) == (20, 0.5)
    with pytest.raises(RefusedError, match=r"max_(new_)?tokens"):
        way.ask(server, max_tokens=4.5)


def test_so_may_those_inside_lists_and_objects(server, submitted):
    body = {"prompt": [[20.0, "21"]], "stop_token_ids": ["5"], "logit_bias": {"5": ".5", "6": -math.inf}}
    body |= {"stream": "yes", "stream_options": {"include_usage": "on"}, "stop": "4"}
    assert "usage" in read_events(*server.request("POST", "/v1/completions", body))[-1]
    (message,) = submitted
    assert (message.prompt, message.params.logit_bias, message.params.stop) == ([20, 21], {5: 0.5, 6: -100}, "4")


def test_ollamas_keys_may_have_any_case(server, submitted):
    common = {"Model": "test", "STREAM": False, "Options": {"top_k": 3}}
    assert server.post("/api/generate", common | {"Prompt": "hi"})[1]["response"] == "ok"
    assert server.post("/api/chat", common | {"Messages": [{"Role": "user", "Content": "hi"}]})[1]["done"]
    assert submitted[0].prompt == submitted[1].prompt
    assert submitted[0].params.top_k == 3
    assert server.post("/api/show", {"Model": "test"})[0] == 200
    assert "images" in server.post("/api/generate", common | {"Prompt": "hi", "Images": ["AAAA"]})[1]["error"]


def test_the_keys_of_a_schema_keep_their_case(server):
    schema = {"type": "object", "properties": {"Name": {"const": 1}}, "required": ["Name"]}
    body = {"model": "test", "prompt": "hi", "stream": False, "Format": schema | {"additionalProperties": False}}
    assert json.loads(server.post("/api/generate", body)[1]["response"]) == {"Name": 1}


@on("openai", "responses", "anthropic", "ollama", "http", "fastchat", streams=[False])
def test_a_lone_surrogate_is_refused_wherever_it_stands(way, server):
    path, body = way.request()
    with pytest.raises(RefusedError, match="user in the body holds a lone surrogate"):
        read_events(*server.request("POST", path, body | {"user": [{"name": "\ud800"}]}))
