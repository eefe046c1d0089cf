import json

import pytest
import trustme

from headrace.bench.clients.connect import BACKENDS, POOLING_BACKENDS
from headrace.cli.main import main
from tests.support.backends.scripted import BACKEND
from tests.support.servers.server import serve_command, serve_in_thread

SWEEP = "--max-concurrency 2,8 --num-prompts 16"


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name not in POOLING_BACKENDS])
def test_each_back_end_reads_the_text_and_the_counts(bench, server, script, backend):
    script.say("a", "b", end="c")
    url = server.grpc_address if backend == "triton-grpc" else server.url
    before = server.llm.metrics.totals.prompt_tokens
    run = bench(url, f"--backend {backend} --no-findings --max-concurrency 2 --num-prompts 3 --save-detailed")
    assert run.figures["generated_texts"] == ["abcccc"] * 3
    assert run.figures["output_lens"] == [6] * 3
    assert run.figures["total_input_tokens"] == server.llm.metrics.totals.prompt_tokens - before
    assert run.figures["estimated_requests"] == 0


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_back_end_passes_on_a_refusal(bench, server, backend):
    url = server.grpc_address if backend == "triton-grpc" else server.url
    run = bench(url, f"--backend {backend} --model absent --num-prompts 2")
    assert run.status == 1
    assert "absent" in run.out.partition("2 failed: ")[2]


def test_the_command_of_vllms_benchmark_works_as_written(bench, server, script, tmp_path):
    talks = [{"conversations": [{"value": f"Question {number}?"}, {"value": "zqzqz"}]} for number in range(100)]
    (tmp_path / "test.json").write_text(json.dumps(talks))
    script.say(end="a")
    run = bench(
        server.url,
        f"--backend openai-chat --endpoint /v1/chat/completions --model test --tokenizer {script.folder} "
        f"--dataset-name sharegpt --dataset-path {tmp_path / 'test.json'} --num-prompts 100 --max-concurrency 5",
    )
    assert f"{'Successful requests:':<40} {100:<10}\n" in run.out
    assert f"{'Total generated tokens:':<40} {500:<10}\n" in run.out
    keys = "date backend label model_id tokenizer_id num_prompts request_rate burstiness max_concurrency duration"
    assert run.figures.keys() >= {*keys.split(), "request_goodput", "p99_itl_ms", "std_e2el_ms"}


def test_a_healthy_sweep_finds_no_problem(bench, server):
    run = bench(server.url, SWEEP)
    assert "No problem was found." in run.out
    assert all(level["total_cached_tokens"] < 15 / 16 * level["total_input_tokens"] for level in run.figures)


@pytest.mark.parametrize(
    ("setting", "flags", "words"),
    [
        ({"enable_prefix_caching": False}, "", "drop --no-enable-prefix-caching"),
        ({"max_num_seqs": 1}, "--dataset-name chat --output-len 8", "Only 1 may run at once. Raise --max-num-seqs"),
        (
            {},
            "--random-input-len 1400 --random-output-len 150 --num-prompts 32 --max-concurrency 32",
            "KV cache is too",
        ),
    ],
)
def test_bench_and_doctor_name_the_one_setting_at_fault(bench, script, capsys, setting, flags, words):
    script.say(end="a", step_seconds=0.002)
    with serve_in_thread(script.config(**setting)) as server:
        said = bench(server.url, f"{SWEEP} {flags}").words
        main(["doctor", server.url])
    for text in (said, " ".join(capsys.readouterr().out.split())):
        assert words in text
        assert text.count("PROBLEM") == 1


def test_a_timestamp_at_the_top_is_found_with_its_position_and_without_its_text(bench, script, tmp_path, capsys):
    rules = " ".join(f"rule{number}" for number in range(100))
    rows = [{"system": f"Now 12:{10 + number}. {rules}", "prompt": f"secret {number}"} for number in range(30)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with serve_in_thread(script.config()) as server:
        flags = "--backend openai-chat --num-prompts 30 --max-concurrency 4 --keep-cache"
        said = bench(server.url, flags, "--dataset-path", tmp_path / "rows.jsonl").words
        main(["doctor", server.url])
        _, samples = server.request("GET", "/diagnostics")
    tokens = len(script.tokenizer.encode("<|system|>Now 12:10").ids)
    for text, position in ((said, "character 9"), (" ".join(capsys.readouterr().out.split()), f"token {tokens}")):
        assert "such as a timestamp, spoils the prefix" in text
        assert f"at {position}," in text
        assert text.count("PROBLEM") == 1
    prefixes = json.loads(samples)["test"]["prefixes"]
    assert all(isinstance(value, int) for sample in prefixes for value in sample.values())


def test_bench_and_doctor_say_what_they_could_not_see(bench, script, capsys):
    with serve_in_thread(script.config(), api_keys=["operator", "guest"]) as server:
        main(["doctor", server.url, "--api-key", "operator"])
        assert "0 requests since the server started are too few" in capsys.readouterr().out
        assert "counters are missing" not in bench(server.url, f"{SWEEP} --api-key operator").words
        as_guest = bench(server.url, f"{SWEEP} --api-key guest")
        assert as_guest.status == 0
        assert "counters are missing" in as_guest.words and "needs the operator's key" in as_guest.words
        for flags, lack in (([], "no key was sent"), (["--api-key", "guest"], "the key that was sent is not it")):
            assert main(["doctor", server.url, *flags]) == 1
            assert f"the server's first --api-key; {lack}" in capsys.readouterr().err
        main(["doctor", server.url, "--api-key", "operator", "--seconds", "0.01"])
        assert "0 requests in 0.01 s" in capsys.readouterr().out


def test_a_certificate_that_nobody_vouches_for_is_accepted_only_on_request(bench, script, tmp_path):
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    with serve_command(script.folder, "--backend", BACKEND, "--ssl-certfile", tmp_path / "pem") as server:
        flags = "--no-findings --max-concurrency 1 --num-prompts 1"
        url = server.url.replace("http:", "https:")
        assert "certificate verify failed" in bench(url, flags).err
        assert bench(url, f"{flags} --insecure").figures["completed"] == 1


def test_a_cold_start_is_named_unless_the_server_was_warmed(bench, script):
    with serve_in_thread(script.config()) as server:
        flags = "--max-concurrency 4 --num-prompts 20"
        cold, warm = bench(server.url, flags).words, bench(server.url, f"{flags} --num-warmups 1").words
    assert "own cold start" in cold and "own cold start" not in warm
    assert "be reused" not in cold + warm
