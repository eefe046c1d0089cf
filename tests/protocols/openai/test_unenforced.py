"""What a schema says and the grammar cannot hold is a 400 if it is strict, and otherwise named in a header."""

import json
import urllib.request

import jsonschema
import pytest

HI = [{"role": "user", "content": "hi"}]
FLAG = {"type": "boolean"}
NUMBERS = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True, "not": {"maxItems": 0}}
SCHEMA = {"type": "object", "properties": {"ok": FLAG, "numbers": NUMBERS}, "required": ["ok"]}


def chat(schema, **strict):
    return {"messages": HI, "response_format": {"type": "json_schema", "json_schema": {"schema": schema, **strict}}}


def requests(**strict):
    tool = {"name": "count", "parameters": SCHEMA, **strict}
    answer = {"type": "json_schema", "name": "answer", "schema": SCHEMA, **strict}
    constraint = {"json": SCHEMA, **strict}
    messages = {"messages": HI, "max_tokens": 16}
    return {
        "answer": ("/v1/chat/completions", chat(SCHEMA, **strict)),
        "tool": ("/v1/chat/completions", messages | {"tools": [{"type": "function", "function": tool}]}),
        "completion": ("/v1/completions", {"prompt": "hi", "structured_outputs": constraint}),
        "response": ("/v1/responses", {"input": "hi", "text": {"format": answer}}),
        "response's tool": ("/v1/responses", {"input": "hi", "tools": [{"type": "function", **tool}]}),
        "message's tool": ("/v1/messages", messages | {"tools": [{"name": "count", "input_schema": SCHEMA, **strict}]}),
        "Triton": (
            "/v2/models/test/generate",
            {"text_input": "hi", "sampling_parameters": {"guided_decoding": constraint}},
        ),
    }


NEVER_STRICT = {
    "message": (
        "/v1/messages",
        {"messages": HI, "max_tokens": 16, "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    ),
    "Ollama's chat": ("/api/chat", {"messages": HI, "format": SCHEMA}),
    "Ollama's generate": ("/api/generate", {"prompt": "hi", "format": SCHEMA}),
}
LENIENT = requests() | NEVER_STRICT
STRICT = requests(strict=True)


def header_of(server, path, body):
    data = json.dumps({"model": "test", **body}).encode()
    with urllib.request.urlopen(
        urllib.request.Request(server.url + path, data, {"content-type": "application/json"})
    ) as reply:
        reply.read()
        return reply.headers["x-headrace-unenforced"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "body"), LENIENT.values(), ids=LENIENT)
def test_a_header_names_what_is_left_out(server, script, path, body, stream):
    script.say(*'{"ok": true}')
    if path.startswith("/v2"):
        path += "_stream" if stream else ""
    else:
        body = body | {"stream": stream}
    assert header_of(server, path, body) == "not, uniqueItems"


def test_there_is_no_header_when_all_is_enforced(server, script):
    script.say(*"true")
    assert header_of(server, "/v1/chat/completions", chat(FLAG)) is None


@pytest.mark.parametrize(("path", "body"), STRICT.values(), ids=STRICT)
def test_a_strict_schema_is_refused_instead(server, path, body):
    status, reply = server.post(path, {"model": "test", **body})
    assert status == 400 and "its `not` cannot be enforced" in json.dumps(reply)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "string", "pattern": "^a$", "minLength": 2}, "no value can fit its schema"),
        ({"type": "string", "maxLength": "3"}, "its `maxLength` cannot be '3'"),
        ({"x-guidance": {"speed": 1}}, "its x-guidance has an option that does not exist"),
    ],
)
def test_a_wrong_schema_is_explained_in_our_own_words(server, schema, cause):
    status, reply = server.post("/v1/chat/completions", chat(schema))
    assert (status, reply["error"]["message"]) == (400, f"the output cannot be constrained to this json: {cause}")


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "favourite"),
    [
        (record(code={"type": "string", "pattern": "^(?!0)[0-9]{3}$"}), "0"),
        ({"type": "object", "propertyNames": {"enum": ["north", "south"]}, "additionalProperties": FLAG}, ","),
        (
            record(
                file={"type": "string", "format": "path", "maxLength": 12}, day={"type": "string", "format": "date"}
            ),
            "0",
        ),
        (record(tidal=FLAG) | {"patternProperties": {"^tidal$": FLAG}}, ","),
        (record(tidal=FLAG) | {"patternProperties": {"^[a-c]$": FLAG}}, ","),
    ],
)
def test_a_real_model_that_leans_on_a_token_still_fits_a_rewritten_schema(real_server, schema, favourite):
    [token] = real_server.post("/tokenize", {"prompt": favourite})[1]["tokens"]
    status, reply = real_server.post(
        "/v1/chat/completions", chat(schema, strict=True) | {"logit_bias": {token: 100}, "seed": 0}
    )
    assert (status, reply["choices"][0]["finish_reason"]) == (200, "stop")
    value = json.loads(reply["choices"][0]["message"]["content"])
    jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
