"""The README's three jobs, as a user has them: from a wheel or a git URL, and outside the checkout.

The test tools hold some libraries back, so the other tests can pass with versions that no user gets.
"""

import csv
import json
import shutil
import subprocess
import sys
import venv

import pytest

from headrace import __version__
from tests.support.servers.server import REAL_MODEL, ROOT, serve_command

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

QUESTION = "What is the capital of France?"


def run(folder, *command, **options):
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def pip(folder, *arguments):
    return run(folder, sys.executable, "-m", "pip", "--python", folder / "bin/python", *arguments)


def built_wheel():
    wheels = list(ROOT.glob(f"dist/headrace-{__version__}-*.whl"))
    return wheels[0] if wheels else pytest.skip("`make wheel` has not been run")


def last_commit():
    return f"git+{ROOT.as_uri()}"


@pytest.fixture(scope="module", params=[built_wheel, last_commit])
def folder(request, tmp_path_factory):
    """An environment that holds headrace and its dependencies alone."""
    folder = tmp_path_factory.mktemp("plain")
    venv.create(folder, symlinks=True)
    pip(folder, "install", "--quiet", request.param())
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve_command(REAL_MODEL, program=[folder / "bin/headrace"], cwd=folder) as server:
        yield server


def test_it_needs_neither_pytorch_nor_transformers(folder):
    installed = {line.partition("==")[0] for line in pip(folder, "freeze").splitlines()}
    assert "tokenizers" in installed
    assert not installed & {"torch", "transformers"}


def test_it_carries_the_notices_of_what_is_compiled_in(folder):
    (licences,) = folder.glob("lib/*/site-packages/headrace-*.dist-info/licenses")
    assert "Wenzel Jakob" in (licences / "nanobind/LICENSE").read_text()
    assert "MIT License" in (licences / "robin-map/LICENSE").read_text()


def test_it_chats_in_the_terminal(folder):
    command = [folder / "bin/headrace", "chat", REAL_MODEL, "--temperature", "0", "--max-tokens", "20"]
    assert "Paris" in run(folder, *command, input=f"{QUESTION}\n")


def test_it_serves_a_model(server):
    messages = [{"role": "user", "content": QUESTION}]
    reply = server.client.chat.completions.create(model=REAL_MODEL, messages=messages, temperature=0, max_tokens=20)
    assert "Paris" in reply.choices[0].message.content


def test_it_classifies_a_file(folder):
    shutil.copytree(ROOT / "examples", folder / "examples")
    files = ["examples/bank-messages.csv", "--examples", "examples/bank-examples.csv"]
    rows = csv.DictReader(run(folder, folder / "bin/headrace", "classify", *files).splitlines())
    assert [row["label"] for row in rows][:3] == ["lost_card", "balance", "exchange_rate"]


def test_it_calls_an_agents_tool(server):
    parameters = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    tool = {"type": "function", "name": "weather", "parameters": parameters}
    response = server.client.responses.create(
        model=REAL_MODEL, input="What is the weather in Paris?", tools=[tool], tool_choice="required", temperature=0
    )
    call = response.output[0]
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})
