"""The libraries that agents are built with work unchanged, on real models."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.servers.peers import agents_environment, node_packages
from tests.support.servers.server import REAL_MODEL, serve_command

pytestmark = pytest.mark.full

HERE = Path(__file__).parent
TOOL_MODEL = "ibm-granite/granite-4.0-350m"
LIBRARIES = ["OpenAIChat", "OpenAIResponses", "Anthropic", "OpenAIAgents", "PydanticAI", "LangChain", "LiteLLM"]
LIBRARIES += ["Instructor", "DSPyWithJson", "Vercel"]
NO_TELEMETRY = {
    "ANONYMIZED_TELEMETRY": "false",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}
REX = {"name": "Rex", "age": 3}


def serve(model):
    """Greedy, so that runs are alike, and with an end to a small model's rambling."""
    defaults = json.dumps({"temperature": 0, "max_new_tokens": 300})
    return serve_command(model, "--served-model-name", "test", "gpt-4o", "--override-generation-config", defaults)


@pytest.fixture(scope="module")
def with_tool_template():
    with serve(TOOL_MODEL) as server:
        yield server


@pytest.fixture(scope="module")
def without_tool_template():
    with serve(REAL_MODEL) as server:
        yield server


def run(library, url, home, tasks):
    """What came of each task. The library sees none of this machine's keys, proxies or caches."""
    environment = NO_TELEMETRY | {"PATH": os.environ["PATH"], "HOME": str(home)}
    if library == "Vercel":
        command = ["node", HERE / "vercel.cjs", url, *tasks]
        environment["NODE_PATH"] = str(node_packages() / "node_modules")
    else:
        command = [agents_environment() / "bin/python", HERE / "libraries.py", library, url, *tasks]
    outcomes = json.loads(subprocess.check_output(command, env=environment, cwd=home, text=True).splitlines()[-1])
    for task, outcome in outcomes.items():
        assert "error" not in outcome, f"{task}: {outcome['error']}"
    assert len(outcomes) == (2 if library == "Instructor" else 2 * len(tasks))
    return outcomes


@pytest.mark.parametrize("library", [*LIBRARIES, "DSPy"])
def test_a_tool_round_trip_and_a_typed_result(with_tool_template, library, tmp_path):
    for task, outcome in run(library, with_tool_template.url, tmp_path, ["tool", "typed"]).items():
        if task.startswith("tool"):
            assert set(outcome["cities"]) == {"Oslo"} and "snow" in outcome["result"], (task, outcome)
        else:
            assert outcome["result"] == REX, task


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_typed_result_from_a_model_without_a_tool_template(without_tool_template, library, tmp_path):
    """pydantic-ai and instructor get it as a required call. The model is too small to choose a call by itself."""
    for task, outcome in run(library, without_tool_template.url, tmp_path, ["typed"]).items():
        assert outcome["result"].keys() == REX.keys(), task
