"""Findings about a server that is not ours."""

import json

import pytest

from headrace.cli.main import main
from tests.support.servers.mock_server import DONE, OK, delta, event, mock_server

VLLM = """\
# TYPE vllm:prompt_tokens_total counter
vllm:prompt_tokens_total{engine="0",model_name="m"} 40000.0
vllm:prompt_tokens_total{engine="1",model_name="m"} 37700.0
vllm:generation_tokens_total{engine="0",model_name="m"} 600.0
vllm:num_preemptions_total{engine="0",model_name="m"} 31.0
vllm:e2e_request_latency_seconds_count{engine="0",model_name="m"} 100.0
vllm:e2e_request_latency_seconds_sum{engine="0",model_name="m"} 900.0
vllm:cache_config_info{block_size="16",enable_prefix_caching="True",num_gpu_blocks="100"} 1.0
"""


def test_doctor_reads_vllms_metrics(capsys):
    with mock_server(pages={"/metrics": VLLM}) as mock:
        assert main(["doctor", f"{mock.url}/v1"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "77,700 tokens in" in said
    assert "The cache holds 1,600 tokens, and a request has 783." in said
    assert "It is not clear whether prompts or generation bound it." in said


@pytest.mark.parametrize(
    ("pages", "cause"),
    [({}, "HTTP 404"), ({"/metrics": "<p>a b</p>"}, "not in Prometheus's"), ({"/metrics": "up 1"}, "vLLM's names")],
)
def test_doctor_says_why_it_cannot_judge_a_server(capsys, pages, cause):
    with mock_server(pages=pages) as mock:
        assert main(["doctor", mock.url]) == 1
    assert cause in capsys.readouterr().err


def test_a_server_that_reports_no_cached_tokens_in_a_shared_prefix_is_told_so(bench):
    usage = {"prompt_tokens": 777, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 0}}
    with mock_server(lambda _: [delta(content="a"), event(usage=usage), DONE]) as mock:
        run = bench(mock.url, "--max-concurrency 2 --num-prompts 10")
    assert "PROBLEM: A shared prefix is computed again" in run.out


def test_a_timestamp_is_found_in_the_prompts_themselves(bench, tmp_path):
    rules = " ".join(f"rule{number}" for number in range(100))
    (tmp_path / "a.json").write_text(json.dumps([f"At 9:{letter}. {rules} {letter}" for letter in "abcdefghij"]))
    with mock_server(lambda _: OK) as mock:
        run = bench(mock.url, "--backend openai-chat --num-prompts 10 --dataset-path", tmp_path / "a.json")
    assert f"at character 6, and are then the same for {len(rules) + 3} characters" in run.words
