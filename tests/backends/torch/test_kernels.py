"""The Triton-language kernels compute what plain PyTorch does, and compile for the GPUs that we name."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from headrace.backends.torch import transformer
from headrace.backends.torch.batch import plan_step
from headrace.backends.torch.kernels import fused
from headrace.backends.torch.memory_plan import worst_step
from headrace.backends.torch.sharding import Rank
from headrace.checkpoints.weights import FactorForm, QuantizedForm
from tests.support.backends.qwen_shapes import QWEN2_7B, dummy_model

SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}  # the most that one block can have
KERNELS = {"_add_norm", "_gated_silu", "_rotate_and_store", "_attend_tile", "_merge_parts", "_copy_pages"}
PRODUCT_KERNELS = {"_packed_product", "_sum_splits", "_unpack_slab"}

QWEN2 = QWEN2_7B | {"num_hidden_layers": 1}
QWEN3 = QWEN2 | {"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 0}
GPTQ_INT4 = QuantizedForm(4, 8, 128, FactorForm("float16"))
Q4_K = QuantizedForm(4, 0, 32, FactorForm("float16", 8, True), FactorForm("float16", 8, True))
Q6_K = QuantizedForm(8, 32, 16, FactorForm("float16", 16, True))
FULL = pytest.mark.full


def test_kernels_match_plain_pytorch(device):
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("kernel_checks.py")]
    environment = os.environ | {"TRITON_INTERPRET": str(int(device == "cpu")), "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def compile_launches(monkeypatch, capability):
    """Makes each launch compile its kernel, specialised as on a GPU, and run nothing. Returns a list of them."""
    target, compiled, run = GPUTarget("cuda", capability, 32), [], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: f"sm_{capability}",  # the key of each kernel's cache
        get_current_stream=lambda device: 0,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", lambda *a, **k: compiled.append(run(*a, **k | {"warmup": True})))
    monkeypatch.setattr(transformer, "kernels_for", lambda device: fused)
    return compiled


@pytest.mark.parametrize("capability", SHARED_MEMORY, ids="sm_{}".format)
@pytest.mark.parametrize(
    ("config", "form", "dtype", "row_counts"),
    [
        pytest.param(QWEN2, GPTQ_INT4, torch.float16, (1, 160, 2048), id="gptq"),
        pytest.param(
            QWEN2, GPTQ_INT4, torch.float16, (32, 48, 64, 80, 96, 128, 144, 192, 256), id="gptq between", marks=FULL
        ),
        pytest.param(QWEN3, Q4_K, torch.bfloat16, (1, 64, 192, 2048), id="q4_k", marks=FULL),
        pytest.param(QWEN3, Q6_K, torch.float16, (1, 64, 192, 2048), id="q6_k", marks=FULL),
        pytest.param(QWEN2, Q6_K, torch.float32, (1, 32, 2048), id="float32", marks=FULL),
    ],
)
def test_every_launch_of_a_7b_layer_compiles_and_fits(monkeypatch, capability, config, form, dtype, row_counts):
    """Meta tensors hold no values, so this also fails if a step reads one back, which a graph could not capture."""
    compiled = compile_launches(monkeypatch, capability)
    model = transformer.Transformer(dummy_model(config, form), Rank(), dtype, torch.device("meta"))
    for rows in row_counts:
        plan = plan_step([worst_step(rows, 0)], model.tiling)
        model.run(plan.batch(torch.from_numpy(plan.indices).to("meta")), model.new_cache(4))
    fused.copy_pages(model.new_cache(4), torch.empty((3, 2), dtype=torch.int32, device="meta"))

    assert {kernel.name for kernel in compiled} == KERNELS | PRODUCT_KERNELS
    for kernel in compiled:
        assert f".target sm_{capability}" in kernel.asm["ptx"] and kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability], kernel.name
        if kernel.name in ("_attend_tile", "_packed_product") and dtype != torch.float32:
            assert "mma" in kernel.asm["ptx"], f"{kernel.name} does not use the tensor cores"
        if kernel.name == "_packed_product" and form is GPTQ_INT4:
            assert re.search(r"mul(\.rn)?\.f16x2", kernel.asm["ptx"]), "weights are not unpacked in pairs"
