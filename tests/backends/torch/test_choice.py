"""Which back end and device the settings and the machine lead to."""

import subprocess
import sys

import pytest
import torch

from headrace.backends import load
from headrace.backends.torch.device import claim_device
from headrace.backends.torch.sharding import Rank
from headrace.config import EngineConfig
from headrace.errors import ConfigError
from headrace.protocols.triton.repository import read_engine_args
from headrace.settings.engine_args import engine_config

VLLM_FLAGS = {"tensor_parallel_size": 4, "gpu_memory_utilization": 0.6}


@pytest.fixture
def settle(monkeypatch):
    def settle(gpus, installed=("torch", "triton"), **settings):
        monkeypatch.setattr(load, "visible_gpus", lambda: gpus)
        monkeypatch.setattr(load, "find_spec", lambda name: name if name in installed else None)
        config = load.settle_backend(EngineConfig(model="", **settings))
        return config.backend, config.device

    return settle


@pytest.mark.parametrize(
    ("gpus", "settings", "expected"),
    [
        (0, {}, ("cpu", "cpu")),
        (1, {}, ("torch", "cuda")),
        (1, {"device": "cpu"}, ("cpu", "cpu")),
        (1, {"backend": "cpu"}, ("cpu", "cpu")),
        (0, VLLM_FLAGS, ("torch", "cuda")),
        (0, {"backend": "torch", "tensor_parallel_size": 2}, ("torch", "cpu")),
        (1, {"backend": "torch"}, ("torch", "cuda")),
        (1, {"backend": "torch", "device": "cpu"}, ("torch", "cpu")),
    ],
)
def test_a_gpu_is_used_when_it_is_there_or_asked_for(settle, gpus, settings, expected):
    assert settle(gpus, **settings) == expected


@pytest.mark.parametrize("installed", [(), ("torch",)])
@pytest.mark.parametrize(
    ("gpus", "settings"),
    [(1, {}), (0, {"device": "cuda"}), (0, {"tensor_parallel_size": 2})],
)
def test_a_missing_extra_stops_with_the_install_command(settle, gpus, settings, installed):
    with pytest.raises(ConfigError, match=r"triton: run `pip install '.\[gpu\]'` .*, or pass --device cpu"):
        settle(gpus, installed, **settings)


def test_device_cpu_overrides_gpu_flags_and_says_so(settle, caplog):
    assert settle(4, installed=(), device="cpu", **VLLM_FLAGS) == ("cpu", "cpu")
    assert "ignores tensor_parallel_size" in caplog.text


def test_a_share_of_gpu_memory_does_not_stop_a_machine_with_no_gpu(settle, caplog):
    assert settle(0, installed=(), gpu_memory_utilization=0.9) == ("cpu", "cpu")
    assert "gpu_memory_utilization is ignored, as the model runs on the CPU" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "cuda"}, "backend must be one of auto, cpu, torch"),
        *(({"device": name}, "device must be one of auto, cpu, cuda") for name in ("gpu", "cuda:", "cuda:-1")),
        ({"backend": "cpu", "device": "cuda:1"}, "cannot run on device cuda:1"),
        ({"backend": "cpu", "device": "cuda"}, "cannot run on device cuda"),
        ({"tensor_parallel_size": 0}, "at least 1"),
        *(({"gpu_memory_utilization": share}, "above 0 and at most 1") for share in (0, 60, float("nan"))),
    ],
)
def test_wrong_settings_are_named(settle, settings, message):
    with pytest.raises(ConfigError, match=message):
        settle(1, **settings)


@pytest.mark.parametrize(
    ("gpus", "capability", "message"),
    [
        (0, None, "finds no GPU"),
        (2, None, "the number of visible GPUs is 2"),
        (4, (7, 5), r"7\.5, but the kernels need"),
    ],
)
def test_gpus_that_cannot_serve_are_refused(monkeypatch, gpus, capability, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "T4")
    with pytest.raises(ConfigError, match=message):
        claim_device(EngineConfig(model="", device="cuda"), Rank(0, 4))


def test_a_triton_instance_gets_the_gpu_that_it_is_pinned_to(settle, monkeypatch, tmp_path):
    (file := tmp_path / "model.json").write_text('{"model": "any"}')
    config = engine_config(read_engine_args(file, gpu="2"))
    assert settle(3, device=config.device) == ("torch", "cuda:2")

    current = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    assert [claim_device(config, Rank())] == current == [torch.device("cuda", 2)]
    with pytest.raises(ConfigError, match=r"cuda:2 and tensor_parallel_size is 2, but .* is 3"):
        claim_device(config, Rank(0, 2))


def test_choosing_and_the_ranks_leader_import_no_pytorch():
    code = """
import sys
from headrace.backends import load
from headrace.backends.torch import ranks
load.settle_backend(load.EngineConfig(model=""))
assert not {"torch", "triton"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.gpu
def test_the_driver_and_pytorch_count_the_same_gpus():
    assert load.visible_gpus() == torch.cuda.device_count() > 0
