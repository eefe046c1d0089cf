"""Every field that would change an answer is honoured, or refused by name."""

import json
from urllib.parse import quote

import openai
import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from headrace.protocols.openai.requests import ChatRequest, CompletionRequest
from tests.support.servers.server import serve_in_thread, wait_until
from tests.support.servers.ways import RefusedError, on

# These are about billing, storage or speed at OpenAI.
NO_EFFECT = {"user", "safety_identifier", "metadata", "store", "service_tier", "prediction"}
NO_EFFECT |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
VLLM_DEFAULTS = {
    "use_beam_search": False,
    "length_penalty": 1.0,
    "spaces_between_special_tokens": True,
    "watermarking": False,
    "bad_words": [],
    "thinking_token_budget": -1,
    "return_prompt_text": False,
    "return_token_offsets": False,
    "routed_experts_prompt_start": 0,
    "stream_interval": 1,
}
whole = on("openai", streams=[False])


@pytest.mark.parametrize(
    ("theirs", "ours"), [(chat_create_params, ChatRequest), (completion_create_params, CompletionRequest)]
)
def test_no_field_of_openais_client_is_overlooked(theirs, ours):
    known = {*ours.__struct_fields__, *ours.unsupported, *NO_EFFECT}
    assert theirs.CompletionCreateParamsBase.__annotations__.keys() - known == set()


@whole
def test_vllms_default_values_are_accepted(way, server):
    assert way.ask(server, **VLLM_DEFAULTS).text == "ok"


@whole
@pytest.mark.parametrize(
    ("field", "value"),
    [("watermarking", True), ("kv_transfer_params", {"do_remote_decode": True}), ("thinking_token_budget", 5)],
)
def test_what_we_cannot_do_is_refused_by_name(way, server, field, value):
    with pytest.raises(RefusedError, match=f"{field} is not supported"):
        way.ask(server, **{field: value})


@on("openai")
def test_repetition_detection_ends_an_answer_that_repeats(way, server, script):
    script.say(end="ok")
    answer = way.ask(server, max_tokens=50, repetition_detection={"max_pattern_size": 2, "min_count": 3})
    assert answer[:2] == ("ok" * 3, "repetition")


@whole
def test_bad_words_and_allowed_token_ids_reach_the_engine(way, server, script, submitted):
    way.ask(server, max_tokens=1, bad_words=["yes"], allowed_token_ids=[script.id("ok")])
    rules = submitted[0].params.token_rules
    assert (rules.bad_words is not None, rules.allowed is not None) == (True, True)


def test_each_served_name_has_its_card(server, monkeypatch):
    monkeypatch.setattr(server.registry.find(), "names", ["test", "owner/model"])
    for card in server.client.models.list():
        assert server.client.models.retrieve(card.id) == card
        for spelling in (card.id, quote(card.id, safe="")):
            assert json.loads(server.request("GET", f"/v1/models/{spelling}")[1]) == card.to_dict()
    for name in ("absent", "TEST"):
        with pytest.raises(openai.NotFoundError, match="does not exist"):
            server.client.models.retrieve(name)


def test_batches_that_arrive_together_pass_the_bound_by_one_batch_at_most(script):
    """Compiling a constraint makes each prompt wait, which must not let the batches interleave."""
    script.say_for_ever()
    batch = {"prompt": ["a"] * 20, "max_tokens": 8000, "guided_regex": "(ok)+"}
    with serve_in_thread(script.config(max_num_queued_reqs=10)) as server:
        connections = [server.post_without_reading("/v1/completions", batch) for _ in range(4)]
        try:
            wait_until(lambda: sum(server.llm.metrics.totals.refused.values()) == 3)
            wait_until(lambda: len(server.llm._dispatcher.mailboxes) == 20)
        finally:
            for connection in connections:
                connection.close()
