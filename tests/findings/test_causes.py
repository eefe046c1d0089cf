"""Servers that are slow for one reason each, which `headrace doctor` must name."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace.backends.cpu.kernels import select, supported_instruction_sets
from headrace.cli.main import main
from tests.support.backends.scripted import BACKEND, ScriptedModel
from tests.support.servers.server import serve_command
from tests.support.servers.ways import Way

SWAPPED_MODELS = "PROBLEM: Models are swapped in and out."
SHARED_CORES = {f"'{name}': It takes turns at the cores with other busy models." for name in "ab"}
QUOTA = "PROBLEM: Requests wait in the queue for their tenant's quota."
SWAPPED_ADAPTERS = "PROBLEM: Requests wait in the queue for a place for their adapter."
CAUSES = {SWAPPED_MODELS, *SHARED_CORES, QUOTA, SWAPPED_ADAPTERS}


@pytest.fixture
def causes_after(capsys):
    """Asks these models, some at a time, and gives the causes that the doctor then names."""

    def run(server, models, at_once, key=""):
        def ask(model):
            return Way("openai completions", False, model, key).ask(server, max_tokens=8, temperature=0)

        with ThreadPoolExecutor(at_once) as threads:
            list(threads.map(ask, models))
        main(["doctor", server.url, "--api-key", key or "none"])
        return CAUSES.intersection(capsys.readouterr().out.splitlines())

    return run


def two_models(folder, step_seconds):
    for name in "ab":
        (folder / name).mkdir()
        ScriptedModel(folder / name).say(end="ok", step_seconds=step_seconds)
    return [folder / "a", folder / "b", "--served-model-name", "a", "b", "--backend", BACKEND]


def test_models_that_do_not_fit_together(tmp_path, causes_after):
    with serve_command(*two_models(tmp_path, 0), "--engine-memory-bytes=400M", "--memory-budget=500M") as server:
        assert causes_after(server, "aaaaa", at_once=1) == set()
        assert causes_after(server, "bab", at_once=1) == {SWAPPED_MODELS}


def test_models_that_are_busy_together(tmp_path, causes_after):
    with serve_command(*two_models(tmp_path, 0.005), "--engine-memory-bytes=400M", "--memory-budget=2G") as server:
        assert causes_after(server, "aaaaa", at_once=5) == set()
        assert causes_after(server, "ab" * 12, at_once=4) == SHARED_CORES


def test_a_tenant_that_may_run_one_request_at_a_time(tmp_path, causes_after):
    ScriptedModel(tmp_path).say(end="ok", step_seconds=0.005)
    tenants = {"one": {"keys": ["one"], "operator": True, "max_running": 1}}
    (tmp_path / "tenants.yaml").write_text(json.dumps({"version": 1, "tenants": tenants}))
    with serve_command(tmp_path, "--backend", BACKEND, "--tenants", tmp_path / "tenants.yaml") as server:
        assert causes_after(server, [""] * 5, at_once=1, key="one") == set()
        assert causes_after(server, [""] * 12, at_once=6, key="one") == {QUOTA}


def test_more_adapters_than_places(adapted, causes_after):
    modules = [f"{name}={adapted(seed=seed).adapter}" for seed, name in enumerate("abc")]
    with serve_command(adapted().base, "--threads=1", "--max-loras=1", "--lora-modules", *modules) as server:
        assert causes_after(server, "ccccc", at_once=1) == set()
        assert causes_after(server, "abc" * 10, at_once=6) == {SWAPPED_ADAPTERS}
        kernels = f'best="{supported_instruction_sets()[0]}",engine="0",model_name="{adapted().base}",used="{select()}"'
        assert f"headrace:instruction_set_info{{{kernels}}} 1.0" in server.request("GET", "/metrics")[1].decode()
