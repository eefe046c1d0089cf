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

from benchmarks.gpu.setting import QWEN2_7B
from headrace.backends.memory import Pools
from headrace.backends.torch import transformer
from headrace.backends.torch.batch import plan_step
from headrace.backends.torch.kernels import fused
from headrace.backends.torch.memory_plan import worst_step
from headrace.backends.torch.sharding import Rank
from headrace.checkpoints.float4 import float4_form
from headrace.checkpoints.weights import FactorForm, QuantizedForm
from headrace.models.blocks import Experts
from tests.support.backends.dummy_models import dummy_model

SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}  # the most that one block can have
KERNELS = {"_add_norm", "_activate", "_rotate_and_store", "_attend_tile", "_merge_parts", "_copy_pages"}
PRODUCT_KERNELS = {"_packed_product", "_sum_splits", "_unpack_slab"}

QWEN2 = QWEN2_7B | {"num_hidden_layers": 1}
QWEN3 = QWEN2 | {"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 0}
GPTQ_INT4 = QuantizedForm(4, 8, 128, FactorForm("float16"))
Q4_K = QuantizedForm(4, 0, 32, FactorForm("float16", 8, True), FactorForm("float16", 8, True))
Q6_K = QuantizedForm(8, 32, 16, FactorForm("float16", 16, True))
FULL = pytest.mark.full

# A layer of each kind, in the shapes of real models, and the kernels that only they launch.
GEMMA_4 = QWEN2_7B | {
    "model_type": "gemma4_text",
    "hidden_size": 2816,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
GEMMA_2 = QWEN2 | {"model_type": "gemma2", "num_attention_heads": 16, "num_key_value_heads": 8}
GPT_OSS = QWEN2 | {
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
}
HYBRID = QWEN2_7B | {"num_hidden_layers": 2, "hidden_size": 4096, "num_attention_heads": 16}
QWEN3_5 = HYBRID | {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"]}
LFM2 = HYBRID | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}
GPT2 = {"model_type": "gpt2", "n_layer": 1}
EXPERT_KERNELS = {"_grouped_product", "_mix_rows", "_normalize"}
DELTA_KERNELS = {"_convolve", "_delta_rule", "_keep_drafts", "_normalize"}


@pytest.mark.parametrize("marks", ["not full", pytest.param("full", marks=FULL)])
def test_kernels_match_plain_pytorch(device, marks):
    command = [sys.executable, "-m", "pytest", "-q", "-m", marks, Path(__file__).with_name("kernel_checks.py")]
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
    compiled = compile_model(monkeypatch, capability, dummy_model(config, form), dtype, row_counts)
    assert {kernel.name for kernel in compiled} == KERNELS | PRODUCT_KERNELS
    for kernel in compiled:
        if kernel.name == "_packed_product" and form is GPTQ_INT4:
            assert re.search(r"mul(\.rn)?\.f16x2", kernel.asm["ptx"]), "weights are not unpacked in pairs"


@FULL
@pytest.mark.parametrize("capability", SHARED_MEMORY, ids="sm_{}".format)
@pytest.mark.parametrize(
    ("config", "form", "dtype", "own_kernels"),
    [
        pytest.param(GEMMA_4, None, torch.bfloat16, EXPERT_KERNELS, id="heads of 256 and 512, experts"),
        pytest.param(GEMMA_4, None, torch.float32, EXPERT_KERNELS, id="the same in float32"),
        pytest.param(GEMMA_2, None, torch.bfloat16, set(), id="caps"),
        pytest.param(GPT_OSS, float4_form("MXFP4", 4096), torch.bfloat16, EXPERT_KERNELS, id="sinks, mxfp4"),
        pytest.param(GPT_OSS, float4_form("NVFP4", 4096), torch.float32, EXPERT_KERNELS, id="nvfp4 in float32"),
        pytest.param(GPT_OSS, Q6_K, torch.float16, EXPERT_KERNELS, id="8-bit experts"),
        pytest.param(QWEN3_5, None, torch.bfloat16, DELTA_KERNELS, id="delta net"),
        pytest.param(LFM2, None, torch.bfloat16, {"_convolve"}, id="short convolution"),
        pytest.param(GPT2, None, torch.float16, set(), id="layer norms"),
    ],
)
def test_the_other_bodies_compile_and_fit(monkeypatch, capability, config, form, dtype, own_kernels):
    model = dummy_model(config, form)
    compiled = compile_model(monkeypatch, capability, model, dtype, (1, 160, 1024))
    assert {kernel.name for kernel in compiled} - PRODUCT_KERNELS == KERNELS | own_kernels
    for experts in (body.experts for body in model.bodies if form and isinstance(body, Experts)):
        assert experts[0].up.weight.form == experts[0].down.weight.form == form


def compile_model(monkeypatch, capability, whole, dtype, row_counts):
    """Meta tensors hold no values, so this also fails if a step reads one back, which a graph could not capture."""
    compiled = compile_launches(monkeypatch, capability)
    model = transformer.Transformer(whole, Rank(), dtype, torch.device("meta"), max_draft=7)
    caches = model.new_caches(Pools(4, 4, 4))
    for rows in row_counts:
        plan = plan_step([worst_step(rows, 0)], model.layout)
        model.run(plan.batch(torch.from_numpy(plan.indices).to("meta")), caches)
    for layers in caches.full + caches.windowed:
        fused.copy_pages(layers, torch.empty((3, 2), dtype=torch.int32, device="meta"))

    for kernel in compiled:
        assert f".target sm_{capability}" in kernel.asm["ptx"] and kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability], kernel.name
        if kernel.name in ("_attend_tile", "_packed_product", "_grouped_product") and dtype != torch.float32:
            assert "mma" in kernel.asm["ptx"], f"{kernel.name} does not use the tensor cores"
    return compiled
