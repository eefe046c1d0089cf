"""Each key of a request is honoured or refused by name, stand-alone and inside Triton."""

import json

import pytest

from tests.support.servers.triton import Stream, text_of

GENERATE = "/v2/models/test/generate"


def generate(server, **sampling):
    return server.post(GENERATE, {"text_input": "a", "sampling_parameters": json.dumps(sampling)})


@pytest.mark.parametrize(
    "sampling",
    [
        {"max_tokens": 2.7},
        {"max_tokens": " 2 ", "top_k": 20.0, "seed": "7", "n": True, "top_p": "1e0"},
        {"max_tokens": 2, "ignore_eos": "anything", "skip_special_tokens": 2},
        {"max_tokens": 2, "spaces_between_special_tokens": False},
        {"max_tokens": 2, "output_kind": 1, "flat_logprobs": True, "stream_interval": 4, "extra_args": {}},
        {"max_tokens": 2, "cache_salt": "mine", "priority": "-3"},
    ],
)
def test_values_are_read_as_the_vllm_back_end_reads_them(either, script, sampling):
    script.say(end="ok")
    status, reply = generate(either, **sampling)
    assert (status, reply.get("text_output")) == (200, "aokok"), reply


def test_best_of_may_keep_every_choice(server):
    assert generate(server, n=2, best_of="2")[1]["text_output"] == ["aok", "aok"]


@pytest.mark.parametrize(
    "sampling",
    [
        {"best_of": 2},
        {"thinking_token_budget": 10},
        {"truncate_prompt_tokens": 1},
        {"extra_args": {"a": 1}},
        {"token_rules": {}},
        {"priority": "high"},
        {"cache_salt": 7},
    ],
)
def test_what_would_change_the_answer_and_cannot_is_refused_by_name(server, sampling):
    status, reply = generate(server, **sampling)
    assert (status, next(iter(sampling)) in reply["error"]) == (400, True), reply


def test_a_constraint_may_have_its_older_name_and_no_unknown_key(either):
    older = json.dumps({"choice": ["river"], "backend": "outlines"})
    assert generate(either, guided_decoding=older)[1]["text_output"] == "ariver"
    unknown = json.dumps({"choice": ["river"], "regexp": "a"})
    assert "'regexp' is not a key" in generate(either, structured_outputs=unknown)[1]["error"]


def test_rules_on_tokens_reach_the_engine(server, script, submitted):
    generate(server, bad_words=["no"], allowed_token_ids=[script.id("ok")], max_tokens=1)
    rules = submitted[0].params.token_rules
    assert rules.bad_words and rules.allowed


@pytest.mark.parametrize("tensor", [{}, {"sampling_parameters": '{"max_tokens": 5}'}])
def test_salt_and_priority_count_even_beside_the_sampling_tensor(server, submitted, tensor):
    server.post(GENERATE, {"text_input": "a", "parameters": {"cache_salt": "s", "priority": -4}, **tensor})
    with Stream(server.grpc_address) as stream:
        for priority in (3, 2**63):
            options = {"priority": priority, "parameters": {"cache_salt": "s"}}
            assert text_of(stream.ask(options=options, text_input="a", **tensor)) == "aok"
    assert [(each.scope.salt, each.priority) for each in submitted] == [("s", -4), ("s", 3), ("s", 2**31 - 1)]
