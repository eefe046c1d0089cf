"""Says in a line if this Python, or the C++ compiler, cannot build headrace. An old Python must be able to parse it."""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

LEAST_PYTHON = (3, 10)
# What the kernels ask of C++20 and of the compiler's vectors.
SAMPLE = """
#include <span>
typedef float Four __attribute__((vector_size(16)));
typedef int FourInts __attribute__((vector_size(16)));
int main() {
  auto first = []<typename T>(std::span<T> values) { return values[0]; };
  Four values[1] = {};
  return __builtin_convertvector(first(std::span<Four>(values)), FourInts)[0];
}
"""


def python_problem():
    is_ours = Path(sys.prefix).resolve() == Path(".venv").resolve()
    if sys.version_info < LEAST_PYTHON:
        remedy = "remove .venv, and name a newer one" if is_ours else "name a newer one"
        return (
            f"Python 3.10 or later is needed, but {sys.executable} is {platform.python_version()}: "
            f"{remedy}, as in `make serve PYTHON=python3.12`"
        )
    if find_spec("ensurepip") is None:
        return f"{sys.executable} cannot make a virtual environment: install python3-venv"
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        return f"{sys.executable} has no headers to compile against: install python3-dev, or python3-devel"
    return None


def compiler_problem():
    compiler = os.environ.get("CXX") or "c++"
    remedy = "install one, such as GCC 12 or Clang 14, and name it if need be, as in `make serve CXX=g++-12`"
    command = [*shlex.split(compiler), "-std=c++2a", "-fsyntax-only", "-x", "c++", "-"]
    try:
        result = subprocess.run(command, input=SAMPLE, capture_output=True, text=True)
    except OSError:
        return f"a C++20 compiler is needed, but there is no `{compiler}`: {remedy}"
    if result.returncode:
        cause = next((line for line in result.stderr.splitlines() if "error" in line), "it fails")
        return f"a C++20 compiler is needed, but `{compiler}` is too old or incomplete ({cause.strip()}): {remedy}"
    return None


if __name__ == "__main__":
    problem = python_problem() or compiler_problem()
    if problem:
        sys.exit(f"headrace: {problem}")
