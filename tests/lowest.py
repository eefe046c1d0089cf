"""Runs the tests with the lowest version of each dependency that pyproject.toml allows. Arguments go to pytest."""

import subprocess
import sys

import tomli
from packaging.requirements import Requirement

from tests.support.servers.peers import lowest_environment
from tests.support.servers.server import ROOT

# Ray, the compiler of .proto files and the oracles for formats need newer libraries than we do.
LEFT_OUT = ["tests/cluster", "tests/backends/torch"]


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
    sys.exit(subprocess.run([python, "-m", "pytest", *ignored, *sys.argv[1:]], cwd=ROOT).returncode)
