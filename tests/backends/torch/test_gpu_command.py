"""`python -m benchmarks.gpu` and `make test-gpu`, as far as they can be tried without a GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

ROOT = Path(__file__).parents[3]
STAGES = ["kernels", "model", "memory", "serve-7b", "baseline", "serve-72b", "peaks", "steps", "crowd", "families"]
NOT_ON_A_GPU_MACHINE = ["openai", "ollama", "ray", "tritonclient", "jsonschema", "headrace.backends.cpu.kernels"]


@pytest.fixture
def modules(tmp_path):
    """A folder whose modules hide the installed ones."""
    folder = tmp_path / "modules"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({NOT_ON_A_GPU_MACHINE}))")
    return folder


def run(modules, *arguments):
    environment = os.environ | {"PYTHONPATH": str(modules)}
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_the_rehearsal_passes_every_stage_with_no_cpp_build_and_no_clients(modules, tmp_path):
    result = run(modules, "benchmarks.gpu", "--rehearse", "--out", tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert (tmp_path / "log.txt").read_text() == result.stdout
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert figures["rehearsal"] is True
    assert list(figures["stages"]) == STAGES
    assert all(stage["status"] == "passed" and stage["figures"] for stage in figures["stages"].values())


def test_a_stage_that_hangs_is_ended_and_the_next_is_reported_with_only_the_wheels_it_needs(modules, tmp_path):
    hang_in_the_first_stage = "if multiprocessing.current_process().name.endswith('-1'): time.sleep(1000)"
    (modules / "triton.py").write_text(f"import multiprocessing, time\n{hang_in_the_first_stage}\nimport lacking")
    (modules / "torch.py").touch()
    for package, tags in (("lacking", "py3-none-any"), ("pytest", "py3-none-any"), ("foreign", "cp27-cp27m-win32")):
        with ZipFile(tmp_path / f"{package}-1.0-{tags}.whl", "w") as wheel:
            wheel.writestr(f"{package}.py", "raise OSError('from the wheel')")

    options = ["--only", "serve-7b", "serve-72b", "--seconds", 5, "--wheels", tmp_path, "--out", tmp_path]
    result = run(modules, "benchmarks.gpu", *options)
    assert result.returncode == 1
    assert re.findall("Using (.*)", result.stdout) == ["lacking-1.0-py3-none-any.whl"]
    stages = json.loads((tmp_path / "figures.json").read_text())["stages"]
    assert {name: (stage["status"], stage["error"]) for name, stage in stages.items()} == {
        "serve-7b": ("timed out", None),
        "serve-72b": ("failed", "OSError: from the wheel"),
    }


def test_the_stages_share_less_than_nine_minutes(modules):
    usage = " ".join(run(modules, "benchmarks.gpu", "--help").stdout.split())
    assert int(re.search(r"the stages share \((\d+)\)", usage)[1]) <= 9 * 60 - 20


def test_every_dependency_is_fetched_or_is_on_a_pytorch_image():
    dependencies = re.search(r"^dependencies = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M)[1]
    names = re.findall(r'^ +"([\w-]+)', dependencies, re.M)
    listed = re.findall(r'^ +"([\w-]+)",', (ROOT / "benchmarks/gpu/wheels.py").read_text(), re.M)
    assert "msgspec" in names
    assert set(names) <= set(listed), "list it in benchmarks/gpu/wheels.py"


@pytest.mark.full
def test_every_gpu_test_is_collected_with_no_cpp_build_and_no_clients(modules):
    result = run(modules, "benchmarks.gpu.pytest_offline", "--collect-only", "-q")
    assert result.returncode == 0, result.stdout + result.stderr
    collected = set(re.findall(r"^(tests/\S+\.py)::", result.stdout, re.M))
    marked = re.compile(r"^@pytest\.mark\.gpu|^(async )?def test_\w+\([^)]*\b(device|make_backend)\b", re.M)
    tests = (path for path in (ROOT / "tests").rglob("test_*.py") if marked.search(path.read_text()))
    assert collected == {str(path.relative_to(ROOT)) for path in tests}
