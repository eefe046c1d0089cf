import json
import random
import tracemalloc

import pytest

from headrace.cluster import affinity
from headrace.cluster.affinity import LOAD_SLACK, Affinity, holder_of, prefix_blocks
from headrace.protocols.responses.ids import item_id, new_response_id

IDLE = {"a": 0, "b": 0}
TEXT, OTHER_TEXT = "one " * 200, "two " * 200


def blocks(**body):
    return prefix_blocks(json.dumps(body).encode())


def test_a_prompt_is_known_whatever_its_protocol_spacing_and_settings():
    spaced = json.dumps({"temperature": 0.5, "prompt": TEXT}, indent=4).encode()
    assert blocks(prompt=TEXT) == prefix_blocks(spaced) == blocks(text_input=TEXT) != []


@pytest.mark.parametrize(
    "body",
    [
        lambda shared, own: {"prompt": shared + own},
        lambda shared, own: {"prompt": [*(shared + own).encode()]},
        lambda shared, own: {"prompt": own, "system": shared},
        lambda shared, own: {"input": own, "instructions": shared},
        lambda shared, own: {"system": f"x-anthropic-billing-header: {own}\n{shared}"},
        lambda shared, own: {"system": [{"text": f"x-anthropic-billing-header: {own}"}, {"text": shared}]},
        lambda shared, own: {"messages": [{"role": "system", "content": shared}, {"role": "user", "content": own}]},
        lambda shared, own: {"messages": [{"role": "user", "content": own}], "tools": [{"description": shared}]},
        lambda shared, own: {"prompt": shared + own, "cache_salt": shared[:3]},
    ],
)
def test_requests_follow_their_prefix_even_to_the_busier_replica(body):
    router = Affinity()
    assert [router.choose(blocks(**body(text, "x" * 100)), IDLE) for text in (TEXT, OTHER_TEXT)] == ["a", "b"]
    assert router.choose(blocks(**body(OTHER_TEXT, "y" * 100)), {"a": 0, "b": LOAD_SLACK}) == "b"
    assert router.choose(blocks(**body(TEXT, "y" * 100)), {"a": LOAD_SLACK, "b": 0}) == "a"


def test_a_prefix_spreads_when_its_replica_is_overloaded_and_then_follows_the_load():
    router, prompt = Affinity(), blocks(prompt=TEXT)
    assert router.choose(prompt, IDLE) == "a"
    assert router.choose(prompt, {"a": 130, "b": 100}) == "a"
    assert router.choose(prompt, {"a": 140, "b": 100}) == "b"
    assert [router.choose(prompt, loads) for loads in ({"a": 1, "b": 0}, {"a": 0, "b": 1})] == ["b", "a"]


def test_a_greeting_that_all_prompts_share_does_not_draw_them_together():
    router = Affinity()
    assert [router.choose(blocks(prompt="hello " * 15 + letter * 2000), IDLE) for letter in "wxyz"] == [*"abab"]


def test_a_replica_that_declined_is_avoided_while_there_is_another():
    router, prompt = Affinity(), blocks(prompt=TEXT)
    assert router.choose(prompt, IDLE) == "a"
    assert router.choose(prompt, IDLE, avoid=["a"]) == router.choose([], IDLE, avoid=["a"]) == "b"
    assert router.choose(prompt, {"a": 0}, avoid=["a"]) == "a"


def test_a_replacement_is_first_in_turn_and_the_others_keep_their_prefixes():
    router = Affinity()
    router.choose(blocks(prompt=TEXT), IDLE)
    assert router.choose(blocks(prompt=OTHER_TEXT), {"a": 0, "c": 0}) == "c"
    assert router.choose(blocks(prompt=TEXT), {"a": 1, "c": 0}) == "a"


def test_the_oldest_prefixes_are_forgotten(monkeypatch):
    router, old, new = Affinity(), blocks(prompt=TEXT), blocks(prompt=OTHER_TEXT)
    monkeypatch.setattr(affinity, "REMEMBERED_BLOCKS", len(new))
    router.choose(old, {"a": 0})
    router.choose(new, {"a": 0})
    assert [router.choose(prompt, IDLE) for prompt in (new, old)] == ["a", "b"]


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": ' + b"[" * 10**5])
def test_a_body_without_a_readable_prompt_goes_to_the_least_loaded(body):
    assert Affinity().choose(prefix_blocks(body), {"a": 2, "b": 1}) == "b"


@pytest.mark.parametrize(
    "salted",
    [
        lambda salt: {"cache_salt": salt},
        lambda salt: {"options": {"Cache_Salt": salt}},
        lambda salt: {"sampling_parameters": json.dumps({"cache_salt": salt})},
    ],
)
def test_tenants_and_salts_have_no_block_in_common(salted):
    body = json.dumps({"prompt": TEXT}).encode()
    every = [prefix_blocks(body, tenant) for tenant in ("key-1", "key-2")]
    every += [blocks(prompt=TEXT, **salted(salt)) for salt in ("a", "b", 'a"b')]
    assert len({block for each in every for block in each}) == 5 * len(every[0]) > 0
    assert blocks(prompt=TEXT, **salted("a"), seed=1) == every[2]


@pytest.mark.parametrize("seed", range(10))
def test_whatever_one_tenant_sends_anothers_requests_go_to_the_same_replicas(seed):
    def route(router, tenant, text):
        body = json.dumps({"prompt": text}).encode()
        return router.choose(prefix_blocks(body, tenant), {"a": 0, "b": 0, "c": 0}, tenant=tenant)

    rng = random.Random(seed)
    texts = [f"{number} " * 200 for number in range(8)]
    alone, crowded = Affinity(), Affinity()
    for text in rng.choices(texts, k=30):
        for other in rng.choices(texts, k=rng.randrange(3)):
            route(crowded, "key-2", other)
        assert route(crowded, "key-1", text) == route(alone, "key-1", text)


def test_tenants_with_one_prompt_each_spread_over_the_replicas():
    router = Affinity()
    chosen = [router.choose([number], IDLE, tenant=f"key-{number}") for number in range(1, 21)]
    assert 7 <= chosen.count("a") <= 13


def test_a_body_of_very_many_values_costs_the_gateway_little_more_than_its_size():
    body = b'{"messages": [' + b"{}," * 300_000 + b"{}]}"
    tracemalloc.start()
    try:
        assert len(prefix_blocks(body)) == affinity.MOST_BLOCKS
        assert tracemalloc.get_traced_memory()[1] < 5 * len(body)
    finally:
        tracemalloc.stop()


def test_conversations_are_told_apart_behind_a_long_opening_wherever_their_cache_marks_move():
    def turn(task, **marks):
        return blocks(system="rules " * 15_000, messages=[{"content": [{"text": "Do", **marks}, {"text": task * 5}]}])

    assert turn(TEXT) == turn(TEXT, cache_control={"type": "ephemeral"}) != turn(OTHER_TEXT)


def test_an_id_leads_back_to_the_replica_that_made_it():
    response = new_response_id("a1b2c3d4")
    reference = {"id": item_id("msg", response, 2), "type": "item_reference"}
    for body in ({"previous_response_id": response}, {"input": [reference]}):
        assert holder_of("/v1/responses", json.dumps(body).encode()) == "a1b2c3d4"
    assert holder_of(f"/v1/responses/{response}", b"") == "a1b2c3d4"
    for body in ({"input": [{"id": reference["id"], "content": "hi"}]}, {"previous_response_id": 5}, []):
        assert holder_of("/v1/responses", json.dumps(body).encode()) is None
