"""A run destroys nothing."""

import json
import os
from pathlib import Path

import pytest
from aiohttp import web

from headrace.cli.main import main
from tests.support.servers.mock_server import OK, mock_server

OUTPUTS = ["--result-filename", "--report", "--plot"]
PROMPTS = '["one", "two"]'


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p.json").write_text(PROMPTS)
    Path("old").write_text("kept")


def run(flags, script=lambda number: OK):
    with mock_server(script) as mock:
        common = f"bench --base-url {mock.url} --no-findings --num-prompts 2 --dataset-path p.json"
        return main(f"{common} {flags}".split()), len(mock.bodies)


@pytest.mark.parametrize("flag", OUTPUTS)
def test_a_file_that_exists_is_refused_before_the_run_unless_it_may_be_overwritten(flag, capsys):
    assert run(f"{flag} old") == (1, 0)
    assert "old exists; name another file, or add --overwrite" in capsys.readouterr().err
    assert Path("old").read_text() == "kept"
    assert run(f"{flag} old --overwrite") == (0, 2)
    assert Path("old").read_text() != "kept"
    assert sorted(path.name for path in Path().iterdir()) == ["old", "p.json"]


@pytest.mark.parametrize("flag", [*OUTPUTS, "--append-result --result-filename"])
@pytest.mark.parametrize("name", ["p.json", "new/../p.json", "soft", "hard", "system.txt", "model/tokenizer.json"])
def test_an_input_is_never_written_to(flag, name, capsys):
    Path("soft").symlink_to("p.json")
    os.link("p.json", "hard")
    Path("model").mkdir()
    for file in ("system.txt", "model/tokenizer.json"):
        Path(file).write_text(PROMPTS)
    assert run(f"--system-prompt system.txt --tokenizer model {flag} {name} --overwrite") == (1, 0)
    assert "an input is never overwritten" in capsys.readouterr().err
    assert Path(name).resolve().read_text() == PROMPTS


@pytest.mark.parametrize("flag", OUTPUTS)
def test_a_run_with_no_success_overwrites_nothing(flag):
    assert run(f"{flag} old --overwrite", lambda _: web.Response(status=500)) == (1, 2)
    assert Path("old").read_text() == "kept"


def test_two_outputs_cannot_be_one_file(capsys):
    assert run("--report out/a --result-dir out --result-filename a --overwrite") == (1, 0)
    assert "both name" in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_file_that_appears_during_the_run_is_kept_and_so_are_the_results():
    def script(number):
        Path("r.json").write_text("another run's")
        return OK

    assert run("--result-filename r.json", script) == (0, 2)
    assert Path("r.json").read_text() == "another run's"
    assert json.loads(Path("r-2.json").read_text())["completed"] == 2


def test_results_are_appended_a_line_each_and_metadata_replaces_no_figure():
    for _ in range(2):
        assert run("--append-result --result-filename r.json --metadata completed=9 --plot /dev/null") == (0, 2)
    results = [json.loads(line) for line in Path("r.json").read_text().splitlines()]
    assert [(result["completed"], result["metadata_completed"]) for result in results] == [(2, "9")] * 2
