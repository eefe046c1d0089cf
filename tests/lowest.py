"""Runs the tests with the lowest version of each dependency that pyproject.toml allows. Arguments go to pytest."""

import subprocess
import sys

import tomli
from packaging.requirements import Requirement

from tests.support.servers.peers import lowest_environment
from tests.support.servers.server import ROOT

# Ray needs newer libraries than we do, and the PyTorch back end is slow to test and has bounds of its own.
LEFT_OUT = ["tests/cluster", "tests/backends/torch"]
# The older transformers that accepts our lowest versions does not ban a word that is longer than the history.
OLD_ORACLE = ["--deselect", "tests/llm/test_token_rules.py::test_the_bans_are_those_of_transformers"]
# A newer library that the lowest one hides may still announce a plugin.
PLUGINS = ["--disable-plugin-autoload", "-p", "asyncio", "-p", "timeout"]


def lowest_versions():
    project = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = []
    for requirement in map(Requirement, project["dependencies"]):
        (lowest,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
        pins.append(f"{requirement.name}=={lowest}")
    return pins


if __name__ == "__main__":
    python = lowest_environment(lowest_versions()) / "bin/python"
    ignored = [f"--ignore={path}" for path in LEFT_OUT]
    command = [python, "-m", "pytest", *PLUGINS, *OLD_ORACLE, *ignored, *sys.argv[1:]]
    sys.exit(subprocess.run(command, cwd=ROOT).returncode)
