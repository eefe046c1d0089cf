"""From the engine's counts, through /metrics, to a finding."""

import time

import pytest

from headrace.backends.interface import InstructionSets
from headrace.config import EngineConfig
from headrace.engine.messages import DraftCounts, Ready, Stats
from headrace.findings.diagnose import diagnose
from headrace.metrics.prometheus import EngineCollector, render
from headrace.metrics.recorder import Recorder
from headrace.metrics.snapshot import Snapshot


def page(stats, prompt_seconds=1.0, **ready):
    recorder = Recorder(EngineConfig(model="m"), Ready(1000, 10_000, "", **ready))
    recorder.step(stats, tokens=0, streams=0, arrived=time.monotonic())
    recorder.totals.prompt_tokens = 10_000
    recorder.totals.prompt_seconds = prompt_seconds
    recorder.totals.generation_seconds = stats.drafts.light_seconds
    recorder.histograms["e2e_request_latency_seconds"].observe(1.0, 10)
    return render(EngineCollector(recorder, "m").collect()).decode()


def found(topic, metrics):
    evidence = Snapshot.parse(metrics, b"").evidence_since(Snapshot())
    return next((finding for finding in diagnose(evidence) if finding.topic == topic), None)


def drafted(accepted, step_seconds=0.06, guess_seconds=0.0):
    counts = DraftCounts(100, [100, 50], [accepted, 0], 100, 100, 100 * step_seconds, 100 * guess_seconds)
    return Stats(drafts=counts)


def test_the_counters_have_vllms_names():
    lines = page(drafted(30)).replace('engine="0",model_name="m"', "").splitlines()
    assert "vllm:spec_decode_num_drafts_total{} 100.0" in lines
    assert "vllm:spec_decode_num_draft_tokens_total{} 150.0" in lines
    assert "vllm:spec_decode_num_accepted_tokens_total{} 30.0" in lines
    assert 'vllm:spec_decode_num_accepted_tokens_per_pos_total{,position="0"} 30.0' in lines


def test_a_draft_model_is_proposed_only_for_slow_light_steps_that_lookup_does_not_help():
    assert "--spec-model" in found("drafts", page(drafted(10))).advice
    assert found("drafts", page(drafted(90))) is None
    assert found("drafts", page(drafted(10, step_seconds=0.006))) is None
    assert found("drafts", page(drafted(10), prompt_seconds=60)) is None


def test_a_draft_model_that_adds_more_time_than_tokens_is_a_problem():
    assert found("drafts", page(drafted(10, guess_seconds=0.02), has_draft_model=True)).kind == "problem"
    assert found("drafts", page(drafted(90, guess_seconds=0.02), has_draft_model=True)) is None


@pytest.mark.parametrize(("recomputed", "lost", "is_bound"), [(6000, 40, True), (6000, 0, False), (100, 40, False)])
def test_a_lack_of_snapshots_is_named_when_it_is_why_prompts_are_computed(recomputed, lost, is_bound):
    finding = found("snapshots", page(Stats(recomputed_tokens=recomputed, lost_snapshots=lost)))
    assert (finding is not None) == is_bound


def test_kernels_are_named_only_if_the_cpu_has_a_better_instruction_set():
    finding = found("instruction-set", page(Stats(), instruction_sets=InstructionSets("avx2", "avx512")))
    assert "They use 'avx2', and the CPU has 'avx512'." in finding.detail
    assert found("instruction-set", page(Stats(), instruction_sets=InstructionSets("avx2", "avx2"))) is None
