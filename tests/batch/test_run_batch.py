import itertools
import json
import os
import random
import signal
import subprocess
import sys

import pytest
from openai.types.chat import ChatCompletion

from headrace.batch.journal import Journal
from headrace.batch.lines import Lines
from headrace.cli.main import main
from headrace.errors import ConfigError
from tests.support.models.families import write_family

TEMPLATE = "{% for each in messages %}{{ each.role }}: {{ each.content }}\n{% endfor %}assistant:"
SYSTEMS = [f"{word} " * 20 for word in ("mill", "weir", "pond")]
KILLED_AFTER = """
import os, signal, sys
from headrace.batch.journal import Journal
from headrace.cli.main import main

def add_or_die(journal, index, result, add=Journal.add):
    if len(journal) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)
    add(journal, index, result)

Journal.add = add_or_die
main(sys.argv[2:])
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_family(folder, "llama")
    return [str(folder), "--served-model-name", "m", "--chat-template", TEMPLATE, "--threads", "1"]


def chat(number, system="", **fields):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": f"question {number}"}]
    body = {"model": "m", "messages": messages, "max_tokens": 4, "temperature": 1, "logprobs": True} | fields
    return {"custom_id": f"r{number}", "method": "POST", "url": "/v1/chat/completions", "body": body}


def mixed(count):
    rng = random.Random(0)
    return [chat(number, rng.choice(SYSTEMS)) for number in range(count)]


def write(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return str(path)


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]  # text would also split at U+0085


def without_ids_and_times(path):
    results = read(path)
    for result in results:
        del result["id"], result["response"]["request_id"]
        del result["response"]["body"]["id"], result["response"]["body"]["created"]
    return results


def test_each_line_gets_its_result_in_order_and_a_failure_costs_no_other(model, tmp_path):
    lines = [
        chat(0),
        chat(1, stream=True),
        chat(2, model="other"),
        chat(3, temperature=-1),
        chat(4) | {"url": "/api/pull"},
        chat(5) | {"url": "/v1/completions", "body": {"model": "m", "prompt": "a", "max_tokens": 2}},
        chat(6) | {"url": "/v1/responses", "body": {"model": "m", "input": "a", "max_output_tokens": 16}},
    ]
    output = tmp_path / "out.jsonl"
    assert main(["run-batch", *model, "-i", write(tmp_path / "in.jsonl", lines), "-o", str(output)]) == 0
    results = read(output)
    assert [result["custom_id"] for result in results] == [line["custom_id"] for line in lines]
    assert [result["response"]["status_code"] for result in results] == [200, 400, 404, 400, 404, 200, 200]
    assert [result["error"] is None for result in results] == [True, False, False, False, False, True, True]
    assert "temperature" in results[3]["error"]["message"]
    assert ChatCompletion.model_validate(results[0]["response"]["body"]).usage.completion_tokens
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize("count", [120, pytest.param(10_000, marks=pytest.mark.full)])
def test_a_run_that_is_killed_twice_gives_the_file_of_an_unbroken_one(model, tmp_path, count):
    command = ["run-batch", *model, "-i", write(tmp_path / "in.jsonl", mixed(count)), "--max-inflight", "16", "-o"]
    assert main([*command, str(tmp_path / "unbroken.jsonl")]) == 0
    output = tmp_path / "out.jsonl"
    journal = tmp_path / "out.jsonl.progress"
    for done in (count // 10, count // 3):
        run = subprocess.run([sys.executable, "-c", KILLED_AFTER, str(done), *command, output], check=False)
        assert run.returncode == -signal.SIGKILL
        assert not output.exists()
        with journal.open("ab") as file:
            file.write(b'7\t{"id": "torn')
    kept = [json.loads(line.partition(b"\t")[2]) for line in journal.read_bytes().splitlines()[1:-1]]
    assert main([*command, str(output)]) == 0
    assert without_ids_and_times(output) == without_ids_and_times(tmp_path / "unbroken.jsonl")
    assert {result["id"] for result in kept} <= {result["id"] for result in read(output)}  # none was done again


def test_a_sampled_response_does_not_depend_on_the_run(model, tmp_path):
    body = {"model": "m", "input": "a", "max_output_tokens": 16, "temperature": 2}
    requests = write(tmp_path / "in.jsonl", [chat(0) | {"url": "/v1/responses", "body": body}] * 2)
    texts = []
    for output in (tmp_path / "first", tmp_path / "second"):
        assert main(["run-batch", *model, "-i", requests, "-o", str(output)]) == 0
        texts.append([result["response"]["body"]["output"][0]["content"] for result in read(output)])
    assert texts[0] == texts[1]
    assert texts[0][0] != texts[0][1]


def test_a_pipe_is_refused_by_name(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ConfigError, match="must be a plain file"):
        Lines(tmp_path / "pipe")


def test_prompts_that_begin_alike_are_worked_on_together(tmp_path):
    write(tmp_path / "in.jsonl", mixed(100))
    lines = Lines(tmp_path / "in.jsonl")
    systems = [lines[index].body["messages"][0]["content"] for index in lines.in_working_order()]
    assert sum(ours != theirs for ours, theirs in itertools.pairwise(systems)) == len(SYSTEMS) - 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_the_same_batch(tmp_path, encoding):
    clean = tmp_path / "clean.jsonl"
    write(clean, mixed(3))
    (tmp_path / "saved.jsonl").write_text("\n" + clean.read_text().replace("\n", "\r\n\r\n"), encoding, newline="")
    assert Lines(tmp_path / "saved.jsonl").digest == Lines(clean).digest


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "not valid JSON"),
        ("[", "one object on each line"),
        ('{"url": "/v1/completions", "body": {}}', "custom_id"),
        ('{"custom_id": "a", "url": "/v1/completions", "body": []}', "body"),
        ('{"custom_id": "a", "url": "/v1/completions", "body": {}, "method": "GET"}', "must be POST"),
    ],
)
def test_a_malformed_line_stops_the_run_before_any_model_loads(tmp_path, capsys, line, cause):
    (tmp_path / "in.jsonl").write_text(f"{json.dumps(chat(0))}\n\n{line}\n")
    assert main(["run-batch", "no/model", "-i", str(tmp_path / "in.jsonl"), "-o", str(tmp_path / "out")]) == 1
    error = capsys.readouterr().err
    assert "line 3" in error and cause in error
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


@pytest.mark.parametrize(("output", "cause"), [("in.jsonl", "never overwritten"), ("old", "add --overwrite")])
def test_no_file_is_lost_to_a_mistyped_output(tmp_path, capsys, output, cause):
    (tmp_path / "old").write_text("results")
    assert main(["run-batch", "m", "-i", write(tmp_path / "in.jsonl", mixed(1)), "-o", str(tmp_path / output)]) == 1
    assert cause in capsys.readouterr().err


def test_progress_belongs_to_one_job_and_one_run(tmp_path):
    journal = Journal(tmp_path / "out", "first", may_discard=False)
    journal.add(0, b'{"error": null}')
    with pytest.raises(ConfigError, match="another run"):
        Journal(tmp_path / "out", "first", may_discard=True)
    journal.close()
    with pytest.raises(ConfigError, match="other requests or models"):
        Journal(tmp_path / "out", "second", may_discard=False)
    assert len(Journal(tmp_path / "out", "second", may_discard=True)) == 0
