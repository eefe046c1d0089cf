import math
import statistics
from itertools import islice

import pytest

from headrace.bench.figures import details, summarize
from headrace.bench.job import Outcome
from headrace.bench.traffic import Load

OUTCOMES = [
    Outcome(100.0, 100.75, [100.25, 100.5, 100.75], ["a", "b", "c"], prompt_tokens=10, output_tokens=3),
    Outcome(100.5, 102.0, [101.5, 102.0], ["de", "fgh"], prompt_tokens=20, output_tokens=5),
    Outcome(102.0, 102.5, [102.5], ["i"], prompt_tokens=30, output_tokens=1),
    Outcome(102.5, 104.0, [102.6], ["j"], prompt_tokens=40, output_tokens=9, error="it broke"),
]


def test_each_figure_follows_from_the_times():
    expected = {
        "duration": 4,
        "completed": 3,
        "failed": 1,
        "total_input_tokens": 60,
        "total_output_tokens": 9,
        "request_throughput": 0.75,
        "output_throughput": 2.25,
        "total_token_throughput": 17.25,
        "max_output_tokens_per_s": 3.5,
        "max_concurrent_requests": 2,
        "mean_ttft_ms": 1750 / 3,
        "median_ttft_ms": 500,
        "std_ttft_ms": statistics.pstdev([250, 1000, 500]),
        "p99_ttft_ms": 990,
        "p12.5_ttft_ms": 312.5,
        "mean_tpot_ms": 187.5,  # of 250 and 125: an answer of one token has none
        "median_itl_ms": 250,
        "mean_itl_ms": 1000 / 3,
        "median_e2el_ms": 750,
    }
    figures = summarize(OUTCOMES, [99, 12.5], {})
    assert {key: figures[key] for key in expected} == pytest.approx(expected)
    assert figures["request_goodput"] is None


@pytest.mark.parametrize(
    ("limits", "good"), [({"ttft": 500}, 2), ({"tpot": 200}, 2), ({"ttft": 500, "tpot": 200}, 1), ({"e2el": 400}, 0)]
)
def test_goodput_counts_the_requests_that_meet_every_limit(limits, good):
    assert summarize(OUTCOMES, [], limits)["request_goodput"] == good / 4


def test_details_keep_a_place_for_a_failure():
    assert details(OUTCOMES)["output_lens"] == [3, 5, 1, 0]
    assert details(OUTCOMES)["errors"] == ["", "", "", "it broke"]


@pytest.mark.parametrize("burstiness", [0.25, 1, 4, math.inf])
def test_arrivals_have_the_rate_and_the_spread_asked_for(burstiness):
    pauses = list(islice(Load(None, 20, burstiness).pauses(seed=0), 20_000))
    assert statistics.fmean(pauses) == pytest.approx(1 / 20, rel=0.05)
    assert statistics.pstdev(pauses) == pytest.approx(1 / 20 / math.sqrt(burstiness), rel=0.05)
