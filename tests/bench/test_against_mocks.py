"""A delay is a lower bound however busy the machine is; the upper bounds only rule out the known mistakes."""

import asyncio
import json
import os
import signal
import socket
import subprocess
from html import escape
from xml.etree import ElementTree

import pytest
from aiohttp import web

from headrace.cli.main import main
from tests.support.servers.mock_server import DONE, OK, delta, event, mock_server, usage
from tests.support.servers.server import HEADRACE, wait_until

ONCE = "--no-findings --max-concurrency 4 --num-prompts 4"


def test_a_chunk_with_only_the_role_does_not_stop_the_clock(bench):
    with mock_server(lambda _: [delta(role="assistant", content=""), 0.3, *OK]) as mock:
        assert 295 < bench(mock.url, ONCE).figures["median_ttft_ms"] < 600


def test_a_chunk_is_not_taken_for_a_token(bench):
    chunks = [step for index in range(25) for step in (0.04 * index, delta(content="a b c d "))]
    with mock_server(lambda _: [*chunks, usage(100), DONE]) as mock:
        run = bench(mock.url, ONCE)
    assert run.figures["median_tpot_ms"] == pytest.approx(10, rel=0.5)
    assert run.figures["mean_itl_ms"] == pytest.approx(40, rel=0.5)
    assert "Gaps between chunks of 4.0 tokens" in run.out
    assert "Inter-token" not in run.out


def test_tokens_are_counted_by_the_server(bench):
    with mock_server(lambda _: [delta(content=" " * 32), usage(32, prompt_tokens=7), DONE]) as mock:
        run = bench(mock.url, ONCE)
    assert (run.figures["total_input_tokens"], run.figures["total_output_tokens"]) == (28, 128)
    assert "estimate" not in run.out


def test_counts_that_the_server_did_not_give_are_called_an_estimate(bench, script):
    with mock_server(lambda _: [delta(content="zq"), delta(content="xzq"), DONE]) as mock:
        run = bench(mock.url, ONCE, "--tokenizer", script.folder)
    assert run.figures["total_output_tokens"] == 4 * 5
    assert "Token counts are an estimate for 4 requests" in run.out


def test_a_reply_without_tokens_fails_and_stays_out_of_the_latencies(bench):
    with mock_server(lambda number: [DONE] if number % 2 else [0.1, *OK]) as mock:
        run = bench(mock.url, ONCE, "--metric-percentiles", 0)
    assert (run.figures["completed"], run.figures["failed"]) == (2, 2)
    assert run.figures["p0_ttft_ms"] > 95
    assert "2 failed: the reply held no tokens" in run.out


def test_no_pool_caps_the_concurrency(bench):
    everyone = asyncio.Event()

    def script(number):
        if number == 149:
            everyone.set()
        return [everyone.wait(), *OK]

    with mock_server(script) as mock:
        run = bench(mock.url, "--no-findings --max-concurrency 150 --num-prompts 200 --timeout 20")
    assert mock.most_open == run.figures["max_concurrent_requests"] == 150
    assert run.figures["completed"] == 200


def test_a_concurrency_that_was_not_reached_is_reported(bench):
    with mock_server() as mock:
        assert "Only 4 requests ran at once, not 50" in bench(mock.url, ONCE, "--max-concurrency", 50).out


def test_the_clock_starts_when_a_request_has_its_place(bench):
    with mock_server(lambda _: [0.05, *OK]) as mock:
        figures = bench(mock.url, "--no-findings --max-concurrency 1 --num-prompts 8 --save-detailed").figures
    assert figures["duration"] >= sum(figures["ttfts"]) > 8 * 0.049


def test_a_rate_spaces_the_requests(bench):
    with mock_server() as mock:
        figures = bench(mock.url, "--no-findings --request-rate 20 --burstiness inf --num-prompts 7").figures
    assert figures["duration"] > 0.25
    assert figures["request_rate"] == 20


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (lambda: web.json_response({"error": {"message": "too long"}}, status=400), "HTTP 400: too long"),
        (lambda: [delta(content="a"), event(error={"message": "no memory"}), DONE], "reported an error: no memory"),
        (lambda: [delta(content="a")], "neither a finish reason nor [DONE]"),
        (lambda: [delta(content="a"), None], "the connection broke"),
        (lambda: [b"data: <html>\n\n"], "not JSON: <html>"),
        (lambda: [b'data: {"choices": "\xff"}\n\n'], "not JSON"),
        (lambda: [b"data: " + b"[" * 100_000 + b"\n\n"], "not JSON"),
        (lambda: [b"data: [1]\n\n"], "not of the openai-chat protocol"),
        (lambda: [delta(content="a"), usage("many"), DONE], "not of the openai-chat protocol"),
        (lambda: [delta(content=[1]), DONE], "not of the openai-chat protocol"),
        (lambda: [60.0], "silent for 1 s"),
    ],
)
def test_a_failure_is_counted_and_explained_and_costs_nothing_else(bench, reply, cause):
    with mock_server(lambda number: OK if number else reply()) as mock:
        run = bench(mock.url, ONCE, "--timeout", 1)
    assert (run.status, run.figures["completed"], run.figures["failed"]) == (0, 3, 1)
    assert cause in run.out


def test_comments_and_crlf_in_a_stream_are_read(bench):
    with mock_server(lambda _: [b": ping\r\n\r\n", *(step.replace(b"\n", b"\r\n") for step in OK)]) as mock:
        assert bench(mock.url, ONCE).figures["completed"] == 4


def test_a_server_that_is_down_is_named(bench):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        asking, sending = bench(url), bench(url, "--model any --num-prompts 3")
    assert asking.status == sending.status == 1
    assert f"cannot ask {url} for its model" in asking.err
    assert sending.out.count("3 failed: Cannot connect") == 1  # and the other levels are not tried


@pytest.mark.parametrize(("flag", "starts"), [("", 2), ("--keep-cache", 1)])
def test_a_level_shares_no_prefix_with_the_last_unless_asked(bench, flag, starts):
    with mock_server() as mock:
        bench(mock.url, f"--no-findings --max-concurrency 1,2 --num-prompts 3 {flag}")
    systems = [body["messages"][0]["content"] for body in mock.bodies]
    assert len(set(systems[:3])) == len(set(systems[3:])) == 1
    assert len({system[:8] for system in systems}) == starts


def test_servers_are_compared_in_one_table_plot_and_page(bench, tmp_path):
    page, plot = tmp_path / "new" / "page.html", tmp_path / "plot.svg"
    with mock_server() as one, mock_server() as two:
        flags = f"{two.url}/v1 --label a<b> c&d --model x y --max-concurrency 1,2 --num-prompts 4"
        run = bench(one.url, flags, "--report", page, "--plot", plot)
    levels = [(level["label"], level["model_id"], level["max_concurrency"]) for level in run.figures]
    assert levels == [("a<b>", "x", 1), ("a<b>", "x", 2), ("c&d", "y", 1), ("c&d", "y", 2)]
    assert {body["model"] for body in two.bodies} == {"y"}
    assert len(ElementTree.parse(plot).findall(".//{*}polyline")) == 3 * 2
    html = page.read_text()
    assert "Findings for a&lt;b&gt;" in html
    assert plot.read_text() in html
    assert not any(outside in html for outside in ("a<b>", "src=", "href=", "url("))


def test_names_and_errors_stay_text_in_the_terminal_the_page_and_the_files_name(tmp_path, capsys):
    odd = "<script>{{ 6 * 7 }}[/b]\x1b[2J\x00"
    pages = {"/v1/models": json.dumps({"data": [{"id": odd}]})}
    with mock_server(lambda number: OK if number else web.json_response({"error": odd}, status=500), pages) as mock:
        flags = f"bench --base-url {mock.url} {ONCE} --save-result --result-dir {tmp_path}"
        files = ["--report", str(tmp_path / "a.html"), "--plot", str(tmp_path / "a.svg")]
        assert main([*flags.split(), "--label", odd + "\udcff", *files]) == 0
    shown, page = r"<script>{{ 6 * 7 }}[/b]\x1b[2J\x00", (tmp_path / "a.html").read_text()
    assert f"1 failed: HTTP 500: {shown}" in capsys.readouterr().out
    assert shown + r"\udcff" in ElementTree.parse(tmp_path / "a.svg").getroot().itertext()
    assert f"on {escape(shown)}." in page
    assert not any(raw in page for raw in ("<script", "\x1b", "\x00"))
    (result,) = tmp_path.glob("*.json")
    assert json.loads(result.read_text())["model_id"] == mock.bodies[0]["model"] == odd


def test_ctrl_c_keeps_the_finished_levels(tmp_path):
    with mock_server(lambda number: OK if number < 6 else [60.0]) as mock:
        flags = f"bench --base-url {mock.url} --max-concurrency 1,2,3 --num-prompts 3 --save-result --report r.html"
        with subprocess.Popen([*HEADRACE, *flags.split()], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
            wait_until(lambda: len(mock.bodies) == 9)
            os.kill(process.pid, signal.SIGINT)
            said = process.stderr.read()
    assert process.returncode == 130
    assert "Traceback" not in said
    (result,) = tmp_path.glob("*.json")
    assert [level["max_concurrency"] for level in json.loads(result.read_text())] == [1, 2]
    assert "<svg" in (tmp_path / "r.html").read_text()


def test_keys_and_extra_fields_are_sent_and_no_key_is_saved(bench):
    with mock_server() as mock:
        flags = '--api-key s3cret --header x-team=a=b --extra-body {"top_k":3} --temperature 0.5 --metadata run=7'
        run = bench(mock.url, f"{ONCE} {flags}")
    assert (mock.headers[0]["authorization"], mock.headers[0]["x-team"]) == ("Bearer s3cret", "a=b")
    assert (mock.bodies[0]["top_k"], mock.bodies[0]["temperature"], run.figures["run"]) == (3, 0.5, "7")
    assert "s3cret" not in json.dumps(run.figures) + run.out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--dataset-name sharegpt", "needs a --dataset-path"),
        ("--dataset-name random --dataset-path x", "takes no --dataset-path"),
        ("--model a b", "--model has 2 values for 1 servers"),
        ("--report .", "cannot write ."),
        ("--header é=1", "--header"),
    ],
)
def test_wrong_flags_stop_it_before_anything_is_sent(bench, flags, cause):
    with mock_server() as mock:
        run = bench(mock.url, flags)
    assert (run.status, mock.bodies) == (1, [])
    assert cause in run.err
