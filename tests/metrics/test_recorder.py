import logging

from headrace.config import EngineConfig
from headrace.engine.messages import Add, DraftCounts, Ready, Stats
from headrace.metrics.load_log import LoadLog
from headrace.metrics.prefix_samples import PrefixSampler
from headrace.metrics.recorder import Recorder
from headrace.sampling import SamplingParams
from headrace.tenants import CacheScope


def request(salt=None):
    return Add(0, list(range(200)), SamplingParams(), [], CacheScope(salt=salt or ""))


def recorder():
    return Recorder(EngineConfig(model="any"), Ready(100, 1000, ""))


def test_a_steps_time_is_divided_by_its_rows():
    metrics = recorder()
    metrics.step(Stats(computed_tokens=40, backend_seconds=2.0), tokens=11, streams=10, arrived=0)
    assert (metrics.totals.prompt_seconds, metrics.totals.generation_seconds) == (1.5, 0.5)


def test_counts_go_on_from_those_of_a_models_earlier_engine():
    first, second = recorder(), recorder()
    first.step(Stats(preemptions=5, drafts=DraftCounts(3, [3, 1], [2, 0])), tokens=0, streams=0, arrived=0)
    second.carry_on(first)
    second.step(Stats(preemptions=2, drafts=DraftCounts(1, [1], [1])), tokens=0, streams=0, arrived=0)
    assert second.totals.preemptions == 7
    assert second.totals.drafts == DraftCounts(4, [4, 1], [3, 0])


def test_sampling_is_bounded_in_rate_and_in_memory():
    sampler = PrefixSampler()
    for millisecond in range(10_000):
        sampler.offer(request(), 0, now=millisecond / 1000)
    assert (sampler.taken, len(sampler.latest)) == (64 + 10 * 4, 64)


def test_a_salted_prompt_leaves_no_trace():
    sampler = PrefixSampler()
    sampler.offer(request(salt="tenant"), 0, now=0)
    sampler.offer(request(), 0, now=1)
    assert [sample.shared for sample in sampler.latest] == [0]


def test_the_log_has_a_line_every_five_seconds_of_load_and_pauses_do_not_dilute_it(caplog):
    metrics = recorder()
    log = LoadLog(metrics)
    with caplog.at_level(logging.INFO):
        for second in [*range(12), *range(1000, 1006)]:
            metrics.stats = Stats(running=0 if second == 11 else 3)
            metrics.totals.generation_tokens += 70
            log(second)
    assert len(caplog.messages) == 3
    assert all("70 out; 3 running" in message for message in caplog.messages)
