"""What the manual of 0.1.0 showed still works, unless CHANGELOG.md has the step to take.

released/ has that manual's programs, commands and files, and what that release wrote: model.py and result.json.
Nothing in it is ever brought up to date.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import yaml

from headrace.cli.serve.models import Wishes
from tests.compatibility.surface import Manual, surface
from tests.support.servers.server import HEADRACE, REAL_MODEL, ROOT, free_port, serve_command
from tests.support.servers.triton import Stream, real_triton, text_of

pytestmark = pytest.mark.full

RELEASED = Path(__file__).with_name("released")
ADDRESS = "http://127.0.0.1:8000"
COMMANDS = (RELEASED / "commands.txt").read_text().splitlines()
CHANGELOG = (ROOT / "CHANGELOG.md").read_text()

# Each line of surface.txt that no longer holds, and words of its step in CHANGELOG.md.
STEPS = {
    "/metrics GET (needs no key)": "--open-metrics",
}


class EveryWord(Manual):
    def shows(self, word):
        return True

    shows_name = shows


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder: a copy of the release's files."""
    copy = shutil.copytree(RELEASED, tmp_path / "released")
    monkeypatch.chdir(copy)
    return copy


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def commands(start):
    return [command for command in COMMANDS if re.match(start, command)]


def words(line):
    return re.findall(r"[^\s(),=]+", line)


def has_in_order(wanted, line):
    rest = iter(words(line))
    return all(word in rest for word in wanted)


def test_each_name_flag_and_route_is_there_or_has_its_step(tmp_path):
    today = surface(EveryWord([]), tmp_path)
    lost = set()
    for section in (RELEASED / "surface.txt").read_text().split("\n\n"):
        title, *lines = section.removeprefix("# ").splitlines()
        for name in words(title.removeprefix("headrace ")):
            offered = [line for heading, lines in today.items() if name in words(heading) for line in lines]
            lost |= {line for line in lines if not any(has_in_order(words(line), each) for each in offered)}
    assert lost == set(STEPS)
    assert all(step in CHANGELOG for step in STEPS.values())


@pytest.mark.parametrize("command", commands("headrace serve"))
def test_a_servers_command_line_is_accepted(command, folder):
    """They name models, GPUs and addresses that a test cannot have."""
    arguments = shlex.split(command)[2:]
    (model,) = Wishes(arguments).models()
    assert model.slot.config.model == (REAL_MODEL if "--model-repository" in arguments else arguments[0])


@pytest.mark.parametrize("command", commands("headrace (?!serve)"))
def test_another_command_runs(command, folder, real_server, real_folder):
    ours = {ADDRESS: real_server.url, "NAME": "test", "PATH": str(real_folder), "100": "2"}
    arguments = [ours.get(word, word) for word in shlex.split(command)[1:]]
    if arguments[0] == "bench" and "--base-url" not in arguments:
        arguments += ["--base-url", real_server.url, "--num-prompts", "2"]
    assert run(*HEADRACE, *arguments, input="Hi\n").strip()
    assert all(Path(word).stat().st_size for word in arguments if word.endswith((".html", ".svg")))


@pytest.mark.parametrize("command", commands("python"))
def test_a_benchmark_starts_and_has_its_flags(command):
    arguments = command.split()[1:]
    program = arguments[:2] if arguments[0] == "-m" else arguments[:1]
    if f"`{program[0]}`" in CHANGELOG:  # the step is to run it as a module
        program = ["-m", f"benchmarks.{Path(program[0]).stem}"]
    explained = run(sys.executable, *program, "--help", cwd=ROOT)
    assert all(word in explained for word in arguments if word.startswith("--"))


@pytest.mark.parametrize(
    ("program", "printed"),
    [
        ("generate.py", r"three.*Paris"),
        ("stream.py", r"(\w+\W+){20}"),
        ("intents.py", r"\(\d+%\): I think.*\(\d+%\): How much.*\(\d+%\): How many"),
    ],
)
def test_a_program_runs(program, printed):
    assert re.search(printed, run(sys.executable, RELEASED / "programs" / program, REAL_MODEL), re.DOTALL)


def test_the_flags_file_starts_a_server_that_the_clients_program_can_use():
    flags = "--config", RELEASED / "flags.yaml", "--host", "127.0.0.1", "--seed", 0
    with serve_command(REAL_MODEL, *flags) as server:
        program = (RELEASED / "programs/client.py").read_text().replace(ADDRESS, server.url)
        printed = run(sys.executable, "-c", program.replace('api_key="none"', 'api_key="second"'))
        assert re.search(r"Paris.*name='.*' age=\d.*lost card", printed, re.DOTALL)
        assert server.request("GET", "/v1/models")[0] == 401
        reply = server.request("POST", "/v1/responses", {"input": "Hi", "max_output_tokens": 1}, {"x-api-key": "first"})
        assert json.loads(reply[1])["temperature"] == 0.2


@pytest.mark.parametrize(
    "case", yaml.safe_load((RELEASED / "requests.yaml").read_text()), ids=lambda case: case["path"]
)
def test_a_request_is_answered(case, real_server):
    status, reply = real_server.request("POST" if "body" in case else "GET", case["path"], case.get("body"))
    assert status == 200, reply
    assert set(case["keys"]) <= set(re.findall(r'"(\w+)":\s*(?!null)\S', reply.decode()))


def test_the_metrics_have_their_names_and_labels(real_server):
    page = real_server.request("GET", "/metrics")[1].decode()
    names = re.findall(r'^([\w:]+)\{(?=.*engine="0")(?=.*model_name="test")', page, re.MULTILINE)
    assert set((RELEASED / "metrics.txt").read_text().split()) <= set(names)


def test_a_result_of_bench_has_the_same_keys_and_can_be_added_to(folder, real_server):
    flags = "--dataset-path", "prompts.csv", "--num-prompts", "2", "--max-concurrency", "2", "--ignore-eos"
    saving = "--append-result", "--result-filename", "result.json"
    run(*HEADRACE, "bench", "--base-url", real_server.url, *flags, *saving)
    old, new = map(json.loads, (folder / "result.json").read_text().splitlines())
    assert old == json.loads((RELEASED / "result.json").read_text())
    assert {key: type(new.get(key, ...)) for key in old} == {key: type(value) for key, value in old.items()}
    assert new["completed"] == old["completed"]


def test_the_model_repository_is_served():
    with serve_command("--model-repository", RELEASED / "model_repository", "--grpc-port", free_port()) as server:
        body = {"text_input": "Rivers", "parameters": {"max_tokens": 20}}
        status, reply = server.post("/v2/models/vllm_model/generate", body)
    assert status == 200
    assert re.fullmatch(r"Rivers.+", reply["text_output"], re.DOTALL)


def test_the_back_end_that_the_release_wrote_runs_in_triton(folder):
    run(*HEADRACE, "triton-backend", "backend")  # it would refuse to replace a model.py that it does not know
    assert (folder / "backend/model.py").read_bytes() == (RELEASED / "backend/model.py").read_bytes()
    with real_triton(folder / "model_repository", folder) as triton, Stream(triton.grpc_address) as stream:
        responses = stream.ask("vllm_model", text_input="One, two,", sampling_parameters={"temperature": 0})
    assert text_of(responses).startswith("One, two, three")


def test_rays_application_builds_from_its_file_and_from_a_command_line():
    """tests/cluster deploys what this builds."""
    from ray import serve

    (application,) = yaml.safe_load((RELEASED / "application.yaml").read_text())["applications"]
    module, name = application["import_path"].split(":")
    build = getattr(import_module(module), name)
    for args in (application["args"], {"model": REAL_MODEL, "data_parallel_size": "2", "threads": "1"}):
        assert isinstance(build(args), serve.Application)
