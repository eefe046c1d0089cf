"""FP8, MXFP4 and NVFP4 in safetensors files, each against the library that defines its layout."""

import json
import subprocess

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from headrace.checkpoints.safetensors.header import read_header
from headrace.checkpoints.safetensors.matrices import StoredMatrices
from headrace.checkpoints.safetensors.quantization import read_method
from headrace.checkpoints.tensor import Tensors
from headrace.checkpoints.weights import float8_values
from headrace.errors import CheckpointError
from headrace.models.load import load_model
from tests.support.models.checkpoint_tools import dequantize, edit_json, projections
from tests.support.models.quantized_models import write_compressed_tensors
from tests.support.models.tiny_models import tiny_model
from tests.support.servers.peers import modelopt_environment

EXPERTS, OUTPUTS, INPUTS = 3, 96, 64
SHAPE = (OUTPUTS, INPUTS)
FP8 = {"quant_method": "fp8"}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def open_matrices(folder):
    config = json.loads((folder / "config.json").read_text())
    tensors = Tensors(folder, read_header(folder / "model.safetensors"))
    return StoredMatrices(tensors, read_method(config, folder / "config.json"))


def write(folder, settings, tensors):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=settings)
    return open_matrices(folder)


def float8(*shape):
    return (torch.randn(shape) * 50).to(torch.float8_e4m3fn)


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def nvfp4_layer():
    return {
        "up.weight": random_bytes(OUTPUTS, INPUTS // 2),
        "up.weight_scale": float8(OUTPUTS, INPUTS // 16).float().abs().to(torch.float8_e4m3fn),
        "up.weight_scale_2": torch.tensor(0.01),
    }


def assert_reads(matrix, expected, rtol=0):
    np.testing.assert_allclose(dequantize(matrix), expected, rtol=rtol)
    np.testing.assert_allclose(dequantize(matrix, 3, 45), expected[3:45], rtol=rtol)


def test_every_float8_has_the_value_that_pytorch_gives_it():
    codes = np.arange(256, dtype=np.uint8)
    np.testing.assert_array_equal(float8_values(codes), torch.from_numpy(codes).view(torch.float8_e4m3fn).float())


@pytest.mark.parametrize(
    ("tile", "scales"),
    [
        (None, lambda: torch.rand(())),
        (None, lambda: torch.rand(OUTPUTS, 1).bfloat16()),
        ([32, 16], lambda: torch.rand(3, 4)),
        ([32, 32], lambda: (torch.rand(3, 2) + 0.1).to(torch.float8_e8m0fnu)),
        ([1, 32], lambda: random_bytes(OUTPUTS, 2, low=110, high=130)),
    ],
)
def test_fp8_equals_what_transformers_unpacks(tmp_path, tile, scales):
    tensors = {"up.weight": float8(*SHAPE), "up.weight_scale_inv": scales()}
    expected = Fp8Dequantize(None)._dequantize_one(*tensors.values(), torch.float32).numpy()
    matrices = write(tmp_path, FP8 | {"weight_block_size": tile}, tensors | {"up.activation_scale": torch.ones(())})
    assert_reads(matrices.matrix("up", SHAPE), expected)
    assert matrices.unread() == []


def test_a_tile_may_overhang_the_matrix(tmp_path):
    codes = float8(*SHAPE)
    scales = torch.rand(2, 2)  # would also divide the matrix evenly
    matrices = write(tmp_path, FP8 | {"weight_block_size": [64, 48]}, {"up.weight": codes, "up.weight_scale": scales})
    expected = codes.float() * torch.kron(scales, torch.ones(64, 48))[:OUTPUTS, :INPUTS]
    assert_reads(matrices.matrix("up", SHAPE), expected.numpy())


@pytest.mark.parametrize(("codes", "scales"), [("up", "up_scale_inv"), ("up.weight", "up.weight_scale")])
@pytest.mark.parametrize("grid", [(3, 2), (2, 1), (OUTPUTS, 1)])
def test_stacked_fp8_experts_equal_what_transformers_unpacks(tmp_path, codes, scales, grid):
    tensors = {codes: float8(EXPERTS, *SHAPE), scales: torch.rand(EXPERTS, *grid)}
    expected = Fp8Dequantize(None)._dequantize_one(*tensors.values(), torch.float32).numpy()
    matrices = write(tmp_path, FP8, tensors)
    for expert, weight in zip(matrices.experts("up", EXPERTS, SHAPE), expected, strict=True):
        assert_reads(expert, weight)
    assert matrices.unread() == []


def test_mxfp4_experts_equal_what_transformers_unpacks(tmp_path):
    tensors = {
        "up_blocks": random_bytes(EXPERTS, OUTPUTS, 2, 16),
        "up_scales": random_bytes(EXPERTS, OUTPUTS, 2, low=90, high=160),
    }
    expected = convert_moe_packed_tensors(*tensors.values(), dtype=torch.float32).numpy()
    matrices = write(tmp_path, {"quant_method": "mxfp4"}, tensors | {"up_bias": torch.ones(1)})
    for expert, weight in zip(matrices.experts("up", EXPERTS, SHAPE, transposed=True), expected, strict=True):
        assert_reads(expert, weight.T)
        assert expert.form.bits == 4
    assert matrices.unread() == ["up_bias"]


@pytest.mark.parametrize("settings", [None, {"quant_method": "mxfp4"}])
def test_float_experts_may_be_stored_transposed(tmp_path, settings):
    stack = torch.randn(EXPERTS, INPUTS, OUTPUTS).bfloat16()
    matrices = write(tmp_path, settings, {"up": stack})
    for expert, weight in zip(matrices.experts("up", EXPERTS, SHAPE, transposed=True), stack, strict=True):
        assert_reads(expert, weight.float().numpy().T)
    with pytest.raises(CheckpointError, match=r"up has shape \[3, 64, 96\], but .* call for 4 experts"):
        matrices.experts("up", 4, SHAPE, transposed=True)


@pytest.mark.parametrize(
    ("preset", "bits"), [("FP8", 8), ("FP8_DYNAMIC", 8), ("FP8_BLOCK", 8), ("MXFP8", 8), ("MXFP4", 4), ("NVFP4", 4)]
)
def test_compressed_tensors_equal_what_their_library_unpacks(tmp_path, preset, bits):
    reference = tiny_model(num_hidden_layers=1)
    model = load_model(write_compressed_tensors(tmp_path, reference, preset, scale_dtype=None))
    rtol = 2**-7 if preset == "NVFP4" else 0  # the library rounds the product of the two scales to bfloat16
    for name, linear in projections(model).items():
        assert_reads(linear.weight, reference.get_submodule(name).weight.numpy(), rtol)
        assert linear.weight.form == "float8" if bits == 8 else linear.weight.form.bits == 4


def test_modelopts_settings_may_lie_in_a_file_of_their_own(tmp_path):
    expected = dequantize(write(tmp_path, NVFP4, nvfp4_layer()).matrix("up", SHAPE))
    edit_json(tmp_path / "config.json", remove=["quantization_config"])
    edit_json(tmp_path / "hf_quant_config.json", producer={"name": "modelopt"}, quantization={"quant_algo": "NVFP4"})
    assert_reads(open_matrices(tmp_path).matrix("up", SHAPE), expected)


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        (NVFP4 | {"quant_algo": "NVFP4_AWQ"}, {}, "`quant_algo` NVFP4_AWQ is not supported"),
        (NVFP4 | {"quantized_layers": {"up": {"quant_algo": "W4A16_AWQ"}}}, {}, "W4A16_AWQ is not supported"),
        (None, {}, r"up.weight has shape \[96, 32\]"),
        (NVFP4, {"up.weight_scale_2": None}, "up.weight_scale_2 is missing"),
        (NVFP4, {"up.weight_scale_2": torch.ones(2)}, "should be one number"),
        (NVFP4, {"up.weight_global_scale": torch.zeros(1)}, "should be a positive number"),
        (NVFP4, {"up.weight_scale": torch.ones(OUTPUTS, 4)}, "up.weight_scale is of type float32"),
        (
            NVFP4,
            {"up.weight_scale": torch.full((OUTPUTS, 4), -1.0).to(torch.float8_e4m3fn)},
            "negative or not a number",
        ),
        (NVFP4, {"up.weight_scale": torch.ones(OUTPUTS, 2).to(torch.float8_e4m3fn)}, r"call for \[96, 4\]"),
        (FP8, {"up.weight": torch.ones(SHAPE).to(torch.float8_e5m2)}, "is of type F8_E5M2"),
        (FP8, {"up.weight": float8(*SHAPE), "up.weight_scale": None}, "up.weight_scale is missing"),
        (FP8, {"up.weight": float8(*SHAPE), "up.weight_scale": torch.ones(5, 2)}, "does not tile a matrix"),
        (FP8 | {"weight_block_size": [0, 128]}, {}, "weight_block_size"),
        (None, {"up.weight": float8(*SHAPE)}, "is of type float8"),
    ],
)
def test_a_layout_that_would_be_misread_is_refused(tmp_path, settings, changes, message):
    tensors = {name: tensor for name, tensor in (nvfp4_layer() | changes).items() if tensor is not None}
    with pytest.raises(CheckpointError, match=message):
        write(tmp_path, settings, tensors).matrix("up", SHAPE).read(0, OUTPUTS)


def test_a_scale_that_changes_the_input_counts_as_unread(tmp_path):
    extras = {"up.input_scale": torch.ones(()), "up.pre_quant_scale": torch.ones(INPUTS)}
    matrices = write(tmp_path, NVFP4, nvfp4_layer() | extras)
    matrices.matrix("up", SHAPE)
    assert matrices.unread() == ["up.pre_quant_scale"]


MODELOPT_SCRIPT = """
import sys, torch
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, NVFP4QTensor
from safetensors.torch import save_file

torch.manual_seed(0)
tensors = {}
def keep(name, packed, expected, **scales):
    tensors.update({f"{name}.weight": packed._quantized_data, f"{name}.expected": expected})
    tensors.update({f"{name}.{key}": scale for key, scale in scales.items()})

weight = torch.randn(256, 384)
packed, scale, second = NVFP4QTensor.quantize(weight, 16)
expected = packed.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
keep("nvfp4", packed, expected, weight_scale=scale, weight_scale_2=second)

packed, scale = MXFP4QTensor.quantize(weight, 32)
keep("mxfp4", packed, packed.dequantize(scale=scale, block_sizes={-1: 32}), weight_scale=scale.view(256, -1))

tiles = {-1: 128, -2: 128}
packed, scale = FP8QTensor.quantize(weight, block_sizes=tiles)
keep("fp8", packed, packed.dequantize(scale=scale, block_sizes=tiles), weight_scale=scale.view(2, 1, 3, 1))

packed, scale, second = NVFP4QTensor.quantize(torch.randn(2, 256, 384), 16)
tensors["stack.expected"] = packed.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
tensors.update(stack=packed._quantized_data.mT, stack_weight_scale=scale.mT, stack_weight_scale_2=second)
save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, sys.argv[1])
"""


@pytest.mark.full
def test_modelopts_layouts_equal_what_it_unpacks(tmp_path):
    path = tmp_path / "model.safetensors"
    subprocess.run([modelopt_environment() / "bin/python", "-c", MODELOPT_SCRIPT, path], check=True)
    edit_json(tmp_path / "config.json", quantization_config=NVFP4 | {"quant_algo": "MIXED_PRECISION"})
    matrices = open_matrices(tmp_path)
    tensors = load_file(path)
    for name in ("nvfp4", "mxfp4", "fp8"):
        assert_reads(matrices.matrix(name, (256, 384)), tensors[f"{name}.expected"].numpy(), rtol=1e-6)
    experts = matrices.experts("stack", 2, (256, 384), transposed=True)
    for expert, expected in zip(experts, tensors["stack.expected"], strict=True):
        assert_reads(expert, expected.numpy(), rtol=1e-6)
