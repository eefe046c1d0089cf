"""What `make` checks and builds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from headrace.backends.cpu import kernels
from headrace.errors import ConfigError
from tests.support.servers.server import ROOT


@pytest.fixture
def checkout(tmp_path):
    for name in ("cmake", "csrc", "tools"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("Makefile", "CMakeLists.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "tests").mkdir()
    return tmp_path


def make(folder, *arguments):
    inherited = ("MAKEFLAGS", "MAKELEVEL", "HEADRACE_ISA")
    environment = {name: value for name, value in os.environ.items() if name not in inherited}
    command = ["make", f"PYTHON={sys.executable}", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def program(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


def test_an_old_python_is_named_before_anything_is_made(checkout):
    pretence = "import runpy, sys; sys.version_info = (3, 9, 6); runpy.run_path(sys.argv[1], run_name='__main__')"
    python = program(checkout / "python3", f'#!/bin/sh\nexec "{sys.executable}" -c "{pretence}" "$@"\n')
    result = make(checkout, "serve", f"PYTHON={python}")
    assert result.returncode and "Python 3.10 or later is needed" in result.stderr
    assert not (checkout / ".venv").exists()


@pytest.mark.parametrize(("compiler", "message"), [("./absent", "there is no `./absent`"), ("./c++17", "too old")])
def test_a_missing_or_old_compiler_is_named_before_anything_is_made(checkout, compiler, message):
    program(checkout / "c++17", '#!/bin/sh\nexec c++ "$@" -std=c++17\n')
    result = make(checkout, "serve", f"CXX={compiler}")
    assert result.returncode and "a C++20 compiler is needed" in result.stderr and message in result.stderr
    assert not (checkout / ".venv").exists()


@pytest.mark.parametrize(
    ("installed", "arguments", "built"),
    [
        (None, ["serve"], ["native"]),
        (None, ["serve", "HEADRACE_ISA=portable"], ["portable"]),
        ("native", ["serve"], []),
        ("native", ["test"], ["all"]),
        ("all", ["serve"], []),
    ],
)
def test_serving_builds_one_instruction_set_and_testing_builds_them_all(checkout, installed, arguments, built):
    if installed:
        (checkout / ".venv").mkdir()
        (checkout / ".venv/build-tools").touch()
        (checkout / f".venv/kernels-{installed}").touch()
    plan = make(checkout, "--dry-run", *arguments).stdout
    assert [word.partition("=")[2] for word in plan.split() if "HEADRACE_KERNELS=" in word] == built


def test_a_native_build_has_only_this_machine_s_best_kernels(checkout):
    tools = Path(sys.executable).parent
    nanobind = subprocess.check_output([sys.executable, "-m", "nanobind", "--cmake_dir"], text=True).strip()
    options = [f"-DCMAKE_MAKE_PROGRAM={tools / 'ninja'}", f"-DPython_EXECUTABLE={sys.executable}"]
    options += [f"-Dnanobind_DIR={nanobind}", "-DHEADRACE_KERNELS=native"]
    subprocess.run([tools / "cmake", "-G", "Ninja", "-B", "build", *options], cwd=checkout, check=True)
    targets = [path.stem for path in (checkout / "build/CMakeFiles").glob("_kernels_*.dir")]
    assert targets == [f"_kernels_{kernels.supported_instruction_sets()[0]}"]


def test_kernels_that_were_not_built_are_passed_over_unless_asked_for(monkeypatch):
    monkeypatch.delenv("HEADRACE_ISA", raising=False)
    monkeypatch.setattr(kernels, "_active", kernels._active)
    monkeypatch.setattr(kernels, "supported_instruction_sets", lambda: ["unbuilt", "portable"])
    assert kernels.select() == "portable"
    with pytest.raises(ConfigError, match="the kernels for unbuilt were not built"):
        kernels.select("unbuilt")
