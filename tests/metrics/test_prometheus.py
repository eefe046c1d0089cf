from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from headrace.config import EngineConfig
from headrace.engine.messages import Ready, Stats
from headrace.metrics.prometheus import EngineCollector
from headrace.metrics.recorder import Recorder
from tests.support.servers.server import is_idle, wait_until


def scrape(server):
    """By name and then whichever label divides it."""
    status, page = server.request("GET", "/metrics")
    assert status == 200
    values = Counter()
    for family in text_string_to_metric_families(page.decode()):
        for name, labels, value, *_ in family.samples:
            if name.startswith("vllm:"):
                assert (labels["model_name"], labels["engine"]) == ("test", "0")
            part = labels.get("finished_reason") or labels.get("le") or labels.get("part")
            values[name.removeprefix("vllm:") + (f" {part}" if part else "")] += value
    return values


def change(server, before):
    wait_until(lambda: is_idle(server.llm))
    after = scrape(server)
    after.subtract(before)
    return after


def test_counters_equal_the_usage_that_clients_saw(server, script):
    script.say("a", "b", "c", "d", "e", "f")
    kinds = [{}, {"max_tokens": 3}, {"stop": "bc"}, {"stop": "c", "max_tokens": 3}, {"n": 3}, {"n": 2, "stop": "b"}]

    def ask(number):
        prompt = f"{'A start that they all share. ' * 4}{number}"
        return server.client.completions.create(model="test", prompt=prompt, **kinds[number % len(kinds)])

    before = scrape(server)
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(ask, range(36)))
    seen = change(server, before)

    usages = [reply.usage for reply in replies]
    cached = sum(usage.prompt_tokens_details.cached_tokens for usage in usages)
    assert seen["prefix_cache_hits_total"] == seen["prompt_tokens_cached_total"] == cached > 0
    for name in ("prompt_tokens_total", "prefix_cache_queries_total", "request_prompt_tokens_sum"):
        assert seen[name] == sum(usage.prompt_tokens for usage in usages)
    for name in ("generation_tokens_total", "request_generation_tokens_sum"):
        assert seen[name] == sum(usage.completion_tokens for usage in usages)
    for reason, count in Counter(choice.finish_reason for reply in replies for choice in reply.choices).items():
        assert seen[f"request_success_total {reason}"] == count
    for name in ("time_to_first_token", "e2e_request_latency", "request_queue_time"):
        assert seen[f"{name}_seconds_count"] == seen[f"{name}_seconds_bucket +Inf"] == 36
    now = scrape(server)
    assert now["gpu_prefix_cache_hit_rate"] == now["prefix_cache_hits_total"] / now["prompt_tokens_total"]


def test_times_add_up_and_land_in_their_buckets(server, script):
    script.say(end="a", step_seconds=0.021)
    before = scrape(server)
    server.client.completions.create(model="test", prompt="Go", max_tokens=5)
    seen = change(server, before)
    parts = sum(seen[f"request_{part}_time_seconds_sum"] for part in ("queue", "prefill", "decode"))
    assert parts == pytest.approx(seen["e2e_request_latency_seconds_sum"])
    assert (seen["time_to_first_token_seconds_bucket 0.02"], seen["inter_token_latency_seconds_count"]) == (0, 4)
    assert seen["headrace:step_seconds_total prompt"] >= 0.021
    assert seen["headrace:step_seconds_total generation"] >= 4 * 0.021


def test_gauges_follow_a_request_that_is_abandoned(server, script):
    script.say_for_ever()
    before = scrape(server)
    with server.post_without_reading("/v1/completions", {"prompt": "Go", "max_tokens": 8000}):
        wait_until(lambda: scrape(server)["num_requests_running"] == 1)
        assert scrape(server)["kv_cache_usage_perc"] > 0
    seen = change(server, before)
    assert (seen["request_success_total abort"], seen["num_requests_running"], seen["kv_cache_usage_perc"]) == (1, 0, 0)
    assert not server.llm._dispatcher._unanswered


def test_a_models_name_stays_one_label(server):
    name = 'a",engine="9"} 1\nup{x="\\n é'
    page = generate_latest(EngineCollector(server.llm.metrics, name + "\udcff")).decode()
    samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
    assert {(sample.labels["model_name"], sample.labels["engine"]) for sample in samples} == {(name + r"\udcff", "0")}


def test_rejected_steps_are_counted():
    recorder = Recorder(EngineConfig(model="any"), Ready(100, 1000, ""))
    recorder.step(Stats(rejected_steps=3), tokens=0, streams=0, arrived=0)
    page = generate_latest(EngineCollector(recorder, "m"))
    assert b'headrace:rejected_steps_total{engine="0",model_name="m"} 3.0' in page
