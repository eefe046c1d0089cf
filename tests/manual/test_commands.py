"""Every command and program in the manual runs, but for those in not_run.py, which `-rs` lists."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.manual.not_run import reason_not_to_run
from tests.manual.pages import PAGES, ROOT, commands, examples, name_of
from tests.manual.terminal import Terminal
from tests.support.servers.server import REAL_MODEL
from tests.support.servers.triton import add_model

pytestmark = pytest.mark.full

WIDTH = 576  # of the real model
RANK = 4


def write_adapter(folder):
    folder.mkdir()
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    layer = "base_model.model.model.layers.0.self_attn.q_proj"
    shapes = {f"{layer}.lora_A.weight": (RANK, WIDTH), f"{layer}.lora_B.weight": (WIDTH, RANK)}
    tensors = {name: np.full(shape, 0.01, np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")


@pytest.fixture
def terminal(tmp_path, real_folder):
    """With the files that the pages take their reader to have."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    write_adapter(tmp_path / "sql-adapter")
    add_model(tmp_path / "model_repository", "vllm_model", {"model": REAL_MODEL})
    with closing(Terminal(tmp_path)) as opened:
        yield opened


def runnable(page):
    return [example for example in examples(page) if not (example.kind == "sh" and reason_not_to_run(example.text))]


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)], ids=name_of)
def test_a_reader_can_follow_the_page(page, terminal):
    for example in runnable(page):
        terminal.follow(example)


@pytest.mark.parametrize("command", sorted(set(filter(reason_not_to_run, commands()))))
def test_what_is_left_out_is_named(command):
    pytest.skip(f"`{command.splitlines()[0]}` {reason_not_to_run(command)}")
