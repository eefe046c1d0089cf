"""The generate routes."""

import json

import pytest

from tests.support.servers.server import is_idle, wait_until
from tests.support.servers.triton import events

GENERATE = "/v2/models/test/generate"


def stream(server, **body):
    status, data = server.request("POST", f"{GENERATE}_stream", body)
    assert status == 200, data
    return events(data)


@pytest.mark.parametrize(("flag", "text"), [({}, "Riversok"), (False, "Riversok"), (True, "ok")])
def test_the_prompt_comes_first_unless_it_is_excluded(either, flag, text):
    body = {"text_input": "Rivers"} | ({} if flag == {} else {"exclude_input_in_output": flag})
    assert either.post(GENERATE, body) == (200, {"model_name": "test", "model_version": "1", "text_output": text})


def test_inputs_and_parameters_stand_at_either_level(either, script):
    script.say(end="ok")
    body = {"id": "7", "text_input": ["a"], "max_tokens": 2, "parameters": {"exclude_input_in_output": True}}
    status, reply = either.post("/v2/models/test/versions/1/generate", body)
    assert (status, reply["id"], reply["text_output"]) == (200, "7", "okok")
    assert either.post(GENERATE, {"text_input": "a"})[1]["text_output"] == "a" + "ok" * 16


def test_a_stream_carries_only_new_text_and_counts_that_add_up(either, script):
    script.say("Hello", b" \xe9\xb9", b"\xad", " world", step_seconds=0.06)
    extras = {"return_finish_reason": True, "return_num_output_tokens": True, "return_num_input_tokens": True}
    responses = stream(either, text_input="Rivers", stream=True, **extras)
    assert len(responses) > 1
    assert "".join(response["text_output"] for response in responses) == "Hello 鹭 world"
    assert [response["finish_reason"] for response in responses] == ["None"] * (len(responses) - 1) + ["stop"]
    assert sum(response["num_output_tokens"] for response in responses) == 5
    assert {response["num_input_tokens"] for response in responses} == {6}


def test_without_the_stream_input_there_is_one_event(either, script):
    script.say("Hello", " world", step_seconds=0.06)
    assert [response["text_output"] for response in stream(either, text_input="a")] == ["aHello world"]


def test_the_sampling_tensor_takes_a_stop_list_and_hides_the_parameters(either, script):
    script.say("ok", " EN", "D", "ED now")
    body = {"text_input": "a", "max_tokens": 1, "sampling_parameters": json.dumps({"stop": ["x", "ENDED"]})}
    assert either.post(GENERATE, body)[1]["text_output"] == "aok "


@pytest.mark.parametrize(("ignore_eos", "tokens"), [("false", 2), ("true", 5)])
def test_strings_stand_for_numbers_and_booleans(either, ignore_eos, tokens):
    sampling = json.dumps({"max_tokens": "5", "temperature": "0.5", "ignore_eos": ignore_eos, "seed": None})
    body = {"text_input": "a", "sampling_parameters": sampling, "return_num_output_tokens": True}
    assert either.post(GENERATE, body)[1]["num_output_tokens"] == tokens


def test_logprobs_come_as_json_text_for_each_choice(either, script):
    extras = {"return_logprobs": True, "return_cumulative_logprob": True}
    _, reply = either.post(GENERATE, {"text_input": "a", "n": 2, "logprobs": 0, "max_tokens": 1, **extras})
    assert (reply["text_output"], reply["cumulative_logprob"]) == (["aok", "aok"], [-0.25, -0.25])
    expected = [{str(script.id("ok")): {"logprob": -0.25, "rank": 1, "decoded_token": "ok"}}]
    assert list(map(json.loads, reply["logprobs"])) == [expected, expected]


def test_what_triton_gets_wrong_works_here(server, script):
    script.say("yes", "##", "#no")
    body = {"text_input": "a", "stream": True, "return_cumulative_logprob": True, "image": None}
    _, reply = server.post(GENERATE, body | {"parameters": {"stop": ["###"], "seed": None}})
    assert (reply["text_output"], reply["cumulative_logprob"]) == ("yes", None)
    assert server.post(GENERATE, body | {"sampling_parameters": {"max_tokens": 1}})[1]["text_output"] == "yes"


@pytest.mark.parametrize("route", [GENERATE, f"{GENERATE}_stream"])
@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"{", "not valid JSON"),
        (b"[]", "JSON object"),
        ({}, "text_input is missing"),
        ({"text_input": ""}, "at least one token"),
        ({"text_input": 3}, "text_input must be a string"),
        ({"text_input": "\ud800"}, "lone surrogate"),
        ({"text_input": ["a", "b"]}, "one element, not 2"),
        ({"text_input": "a" * 9000}, "8192 tokens, and the 9000"),
        ({"text_input": "a", "id": 3}, "id must be a string"),
        ({"text_input": "a", "stream": "yes"}, "stream must be true or false"),
        ({"text_input": "a", "stream": True, "exclude_input_in_output": False}, "cannot be false"),
        ({"text_input": "a", "parameters": []}, "parameters must be an object"),
        ({"text_input": "a", "max_tokenz": 3}, "'max_tokenz' is not a sampling parameter"),
        ({"text_input": "a", "max_tokens": "many"}, "max_tokens"),
        ({"text_input": "a", "temperature": -1}, "temperature is wrong: Expected `float` >= 0"),
        ({"text_input": "a", "sampling_parameters": "{"}, "sampling_parameters is not valid JSON"),
        ({"text_input": "a", "lora_name": "x"}, "has no adapter 'x'"),
        ({"text_input": "a", "image": "AAAA"}, "image is not supported"),
        ({"text_input": "a", "embedding_request": "{}"}, "input is missing"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_cause(server, route, body, words):
    status, reply = server.post(route, body)
    assert (status, words in reply["error"]) == (400, True), reply


def test_the_wrong_method_is_a_405(either):
    assert either.request("GET", GENERATE)[0] == 405


def test_structured_outputs_come_as_json_text_within_json_text(either):
    sampling = json.dumps({"structured_outputs": json.dumps({"choice": ["river"]})})
    assert either.post(GENERATE, {"text_input": "a ", "sampling_parameters": sampling})[1]["text_output"] == "a river"


def test_an_unknown_model_or_version_is_a_404(either):
    for path in ("/v2/models/other/generate", "/v2/models/test/versions/2/generate"):
        assert either.post(path, {"text_input": "a"})[0] == 404


@pytest.mark.parametrize("streamed", [False, True])
def test_a_client_that_leaves_stops_costing_compute(server, script, streamed):
    script.say_for_ever()
    with server.post_without_reading(f"{GENERATE}_stream", {"text_input": "a", "max_tokens": 8000, "stream": streamed}):
        wait_until(lambda: server.llm.stats.running == 1)
    wait_until(lambda: is_idle(server.llm))
