from dataclasses import replace

import pytest

from headrace.findings.diagnose import diagnose
from headrace.findings.evidence import Counters, Evidence, Point, Probe
from headrace.findings.prefixes import PrefixSample

COUNTERS = Counters(100, 80_000, 600, latency_seconds=100, queue_seconds=5, preemptions=0, cached_tokens=75_000)
FLAT = [Point(5, 1.2, 4, 4.2), Point(20, 1.25, 13, 16), Point(50, 1.2, 32, 41)]


def prefixes(shared=750, reused=750, run=(0, 0), count=20):
    return [PrefixSample(800, shared, reused, *run)] * count


def found(topic, **evidence):
    return next((finding for finding in diagnose(Evidence(**evidence)) if finding.topic == topic), None)


def steps(prompt, generation, **changes):
    return replace(COUNTERS, step_seconds={"prompt": prompt, "generation": generation}, **changes)


def test_a_healthy_server_has_only_facts():
    findings = diagnose(Evidence(steps(8, 2), prefixes(), sweep=FLAT))
    assert [(finding.kind, finding.topic) for finding in findings] == [("fact", "bound"), ("fact", "knee")]


@pytest.mark.parametrize(("prompt", "words"), [(9, "by prompts"), (1, "by generation"), (5, "about equal")])
def test_the_time_split_says_what_bounds_it(prompt, words):
    assert words in found("bound", counters=steps(prompt, 10 - prompt)).headline


def test_without_a_time_split_a_prompt_timed_alone_says_it():
    assert "by prompts" in found("bound", sweep=FLAT, probe=Probe(0.8, 0.7)).headline
    assert "by generation" in found("bound", sweep=FLAT, probe=Probe(0.8, 0.1)).headline
    assert found("bound", sweep=FLAT[:1], probe=Probe(0.8, 0.1)).kind == "doubt"  # it may have been idle
    assert found("bound", counters=COUNTERS).kind == "doubt"


@pytest.mark.parametrize(
    ("caching", "advice"),
    [(False, "drop --no-enable-prefix-caching"), (True, "raise --kv-cache-memory-bytes"), (None, "slot or replica")],
)
def test_an_unreused_prefix_comes_with_its_cure_and_its_gain(caching, advice):
    finding = found("unreused-prefix", counters=steps(8, 2, prefix_caching=caching), prefixes=prefixes(reused=0))
    assert advice in finding.advice
    assert "saves 94% of the work on prompts, for up to 4.0 times" in finding.advice


@pytest.mark.parametrize(("warm", "kind"), [(0.78, "problem"), (0.55, "doubt"), (0.1, None), (None, "doubt")])
def test_reuse_is_judged_by_time_where_the_server_does_not_report_it(warm, kind):
    finding = found("unreused-prefix", prefixes=prefixes(reused=None), sweep=FLAT, probe=warm and Probe(0.8, warm))
    assert (finding and finding.kind) == kind


def test_a_spoiled_prefix_comes_with_its_position_and_its_gain():
    finding = found("spoiled-prefix", counters=steps(10, 0), prefixes=prefixes(10, 10, (20, 731)))
    assert "from token 11 to token 20, and are then the same for 711 tokens" in finding.detail
    assert "saves 90% of the work on prompts, for up to 10.0 times" in finding.advice


@pytest.mark.parametrize(
    "samples",
    [prefixes(reused=0, count=4), prefixes(30, 0), prefixes(10, 10, (700, 790)), prefixes(10, 10, (20, 731), 4)],
)
def test_too_few_samples_or_too_little_waste_is_no_problem(samples):
    assert all(finding.kind != "problem" for finding in diagnose(Evidence(steps(8, 2), samples)))


@pytest.mark.parametrize(
    ("cause", "topic", "kind"),
    [("max_num_seqs", "queue", "problem"), ("kv_cache", "kv-cache", "problem"), ("compute", "queue", "fact")],
)
def test_a_long_queue_is_put_down_to_what_was_short(cause, topic, kind):
    counters = replace(COUNTERS, queue_seconds=60, shortage_seconds={"compute": 1, cause: 9})
    others = [finding for finding in diagnose(Evidence(counters)) if finding.topic != "bound"]
    assert [(finding.topic, finding.kind) for finding in others] == [(topic, kind)]


def test_a_queue_without_a_known_cause_is_a_doubt():
    assert found("queue", counters=replace(COUNTERS, queue_seconds=60)).kind == "doubt"


def test_preemptions_show_a_small_kv_cache():
    assert "preempted 30 times" in found("kv-cache", counters=replace(COUNTERS, preemptions=30)).detail


@pytest.mark.parametrize(
    ("rates", "headline"),
    [
        ((1.2, 1.25, 1.2), "Throughput is flat: past 1 at once"),
        ((2, 9.5, 10), "Past 4 at once, only latency grows"),
        ((2, 10, 5), "Past 4 at once, throughput falls"),
        ((2, 5, 10), "Throughput still grows with 16 at once"),
    ],
)
def test_the_knee_is_the_first_level_near_the_best(rates, headline):
    sweep = [Point(clients, rate, 1, clients / rate) for clients, rate in zip((1, 4, 16), rates, strict=True)]
    assert found("knee", sweep=sweep).headline.startswith(headline)


def test_a_well_cached_run_is_told_of_its_cold_start_and_not_to_reuse_more():
    evidence = {"counters": steps(8, 2, cached_tokens=77_600), "prefixes": prefixes(785, 785)}
    assert "97% of them came from the cache already" in found("bound", **evidence).advice
    assert "reused" not in found("bound", **evidence).advice
    assert "about 33% of all the work on prompts" in found("cold-start", **evidence, started_cold=True).detail
    assert found("cold-start", **evidence) is None
    assert "let more of each be reused" in found("bound", counters=steps(8, 2, cached_tokens=0)).advice
