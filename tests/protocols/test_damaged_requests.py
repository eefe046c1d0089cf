"""However a request is damaged, it is served or blamed, in its protocol's form, and nothing is left of it."""

import json
import logging
from contextlib import suppress

import grpc
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.backends.scripted import TEMPLATE, ScriptedModel
from tests.support.servers.mutations import damaged_bytes, damaged_json
from tests.support.servers.server import is_idle, serve_in_thread, wait_until
from tests.support.servers.ways import RefusedError, read_events

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "F", "parameters": SCHEMA}}]
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "hi"}], "name": "me"},
    {"role": "assistant", "reasoning": "Hm", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
    {"role": "tool", "tool_call_id": "1", "content": "2"},
]
SAMPLING = {"temperature": 1, "top_k": 5, "top_p": 0.5, "presence_penalty": 1, "stop": ["x"]}
VLLM = SAMPLING | {"n": 2, "seed": 1, "max_tokens": 3, "min_tokens": 1, "logit_bias": {"5": 1}, "stop_token_ids": [5]}
OPENAI = VLLM | {"model": "test", "priority": 1, "cache_salt": "s", "truncate_prompt_tokens": 50, "request_id": "r"}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
OLLAMA = {"model": "test", "options": SAMPLING | {"num_predict": 3, "repeat_penalty": 1}, "keep_alive": "1m"}
OLLAMA |= {"format": SCHEMA, "think": True, "logprobs": True, "top_logprobs": 1, "truncate": True, "stream": True}
TRITON = {"text_input": "a", "stream": True, "return_logprobs": True, "id": "1"}
TAG = {"structures": [{"begin": "<f>", "schema": SCHEMA, "end": "</f>"}], "triggers": ["<f"]}
QUESTIONS = [
    {
        "type": "choice",
        "name": "c",
        "instructions": "?",
        "choices": [{"value": "a", "description": "A"}, {"value": True}],
    },
    {"type": "score", "instructions": "?", "levels": [{"label": "a"}, {"label": "b", "description": "B"}]},
    {"type": "predicate", "instructions": [{"type": "input_text", "text": "?"}]},
]
FUNCTION = {"type": "function", "name": "f", "description": "F", "parameters": SCHEMA, "strict": True}
RESPONSES = {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "hi"}, {"type": "input_image"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "2"},
        {"type": "custom_tool_call", "call_id": "2", "name": "c", "input": "a"},
    ],
    "tools": [{"type": "namespace", "name": "n", "tools": [FUNCTION]}, {"type": "custom", "name": "c"}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "c"}]},
    "text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}},
    "reasoning": {"effort": "low"},
    "max_output_tokens": 3,
    "stream": True,
}
THOUGHT = {"type": "thinking", "thinking": "Hm"}
DOCUMENT = {"type": "document", "title": "T", "source": {"type": "text", "data": "a"}}
ANTHROPIC = {
    "system": [{"type": "text", "text": "a"}],
    "messages": [
        {"role": "user", "content": [DOCUMENT, {"type": "image"}]},
        {"role": "assistant", "content": [THOUGHT, {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "2", "is_error": True}]},
    ],
    "tools": [{"name": "f", "description": "F", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "stop_sequences": ["x"],
    "max_tokens": 3,
    "stream": True,
}
VALID = [
    ("/v1/responses", RESPONSES),
    ("/v1/messages", ANTHROPIC),
    ("/v1/messages/count_tokens", ANTHROPIC),
    ("/v1/chat/completions", OPENAI | STREAMED | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 1}),
    (
        "/v1/chat/completions",
        {"messages": MESSAGES[:1], "tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}}
        | {"chat_template_kwargs": {"enable_thinking": True}, "reasoning_effort": "low"},
    ),
    ("/v1/completions", OPENAI | {"prompt": [[5, 6], [7]], "echo": True, "logprobs": 1, "logprob_token_ids": [5]}),
    ("/v1/completions", {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}),
    ("/v1/completions", {"prompt": "a", "structured_outputs": {"structural_tag": TAG, "whitespace_pattern": " "}}),
    ("/v1/decisions", {"input": MESSAGES[:1], "questions": QUESTIONS, "cache_salt": "s"}),
    ("/tokenize", {"messages": MESSAGES, "tools": TOOLS, "return_token_strs": True, "continue_final_message": False}),
    ("/detokenize", {"tokens": [5, 200], "model": "test"}),
    ("/api/chat", OLLAMA | {"messages": MESSAGES, "tools": TOOLS}),
    ("/api/generate", OLLAMA | {"prompt": "a", "system": "b", "context": [5], "raw": False}),
    ("/api/show", {"model": "test", "name": "test"}),
    ("/v2/models/test/generate", TRITON | {"parameters": VLLM | {"logprobs": 1}}),
    (
        "/v2/models/test/generate_stream",
        TRITON | {"sampling_parameters": VLLM | {"structured_outputs": {"json": SCHEMA}}},
    ),
    (
        "/worker_generate_stream",
        SAMPLING | {"prompt": "a", "model": "test", "max_new_tokens": 3, "stop_token_ids": [5]},
    ),
    ("/count_token", {"prompt": "a", "model": "test"}),
]
efforts = pytest.mark.parametrize("examples", [80, pytest.param(600, marks=pytest.mark.full)])


@pytest.fixture(scope="module")
def _capable(tmp_path_factory):
    template = "{# <think> <tool_call> #}{{ tools | tojson }}{{ messages | map(attribute='tool_calls') | list }}"
    script = ScriptedModel(tmp_path_factory.mktemp("capable"), template=template + TEMPLATE)
    script.say("ok")
    with serve_in_thread(script.config(max_model_len=600), grpc=True) as server:
        yield server


@pytest.fixture
def capable(_capable, caplog):
    yield _capable
    wait_until(lambda: is_idle(_capable.llm))
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


@efforts
@pytest.mark.parametrize(("path", "valid"), VALID, ids=[path for path, _ in VALID])
def test_over_http(capable, path, valid, examples):
    assert read_events(*capable.request("POST", path, valid))

    @settings(max_examples=examples)
    @given(st.one_of(*[damaged_json(valid)] * 4, damaged_bytes(json.dumps(valid).encode())))
    def check(body):
        with suppress(RefusedError):
            read_events(*capable.request("POST", path, body))

    check()


def grpc_request():
    request = service_pb2.ModelInferRequest(model_name="test", model_version="1", id="1")
    request.parameters["max_tokens"].int64_param = 3
    request.parameters["stop"].string_param = "x"
    request.inputs.add(name="text_input", datatype="BYTES", shape=[1])
    request.inputs.add(name="stream", datatype="BOOL", shape=[1])
    request.raw_input_contents.extend([b"\x02\0\0\0hi", b"\x01"])
    request.outputs.add(name="text_output")
    return request


@efforts
def test_over_grpc(capable, examples):
    with grpc.insecure_channel(capable.grpc_address) as channel:
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer

        @settings(max_examples=examples * 3)
        @given(damaged_bytes(grpc_request().SerializeToString(deterministic=True)))
        def check(data):
            try:
                request = service_pb2.ModelInferRequest.FromString(data)
            except DecodeError:  # gRPC itself turns these away
                return
            responses = list(infer(iter([request])))
            finals = [each.infer_response.parameters["triton_final_response"].bool_param for each in responses]
            assert finals == [False] * (len(responses) - 1) + [True]
            assert "internal error" not in responses[-1].error_message

        assert not list(infer(iter([grpc_request()])))[-1].error_message
        check()
