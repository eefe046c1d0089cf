"""Each of GGUF's types, on random bytes, against the gguf library."""

import gguf
import numpy as np
import pytest

from headrace.checkpoints.gguf.blocks import BLOCK_TYPES, TYPE_NAMES
from headrace.checkpoints.gguf.matrix import GgufMatrix, expert_matrices
from headrace.checkpoints.tensor import StoredTensor
from headrace.checkpoints.weights import storage_text
from headrace.errors import CheckpointError
from tests.support.models.checkpoint_tools import dequantize
from tests.support.models.quantized_models import random_blocks

EXPERTS, OUTPUTS, INPUTS = 3, 5, 768
LLAMA_CPP_TYPES = [name for name in BLOCK_TYPES if name in gguf.GGMLQuantizationType.__members__]


def stored(tmp_path, data, kind, shape):
    (tmp_path / "model.gguf").write_bytes(b"padding" + data.tobytes())
    return StoredTensor("experts", tmp_path / "model.gguf", len(b"padding"), kind, shape)


def test_types_have_the_numbers_and_sizes_that_the_library_gives_them():
    assert len(LLAMA_CPP_TYPES) == 14
    for name in LLAMA_CPP_TYPES:
        kind = gguf.GGMLQuantizationType[name]
        assert TYPE_NAMES[kind.value] == name
        assert (BLOCK_TYPES[name].weights, BLOCK_TYPES[name].layout.itemsize) == gguf.GGML_QUANT_SIZES[kind]


@pytest.mark.parametrize("name", LLAMA_CPP_TYPES)
def test_each_expert_of_a_stack_equals_what_the_library_unpacks(tmp_path, name):
    kind = gguf.GGMLQuantizationType[name]
    data = random_blocks(kind, (EXPERTS, OUTPUTS, INPUTS), np.random.default_rng(0))
    experts = expert_matrices(stored(tmp_path, data, name, (EXPERTS, OUTPUTS, INPUTS)), EXPERTS, (OUTPUTS, INPUTS))
    expected = gguf.dequantize(data, kind)
    np.testing.assert_array_equal([dequantize(expert) for expert in experts], expected)
    np.testing.assert_array_equal(dequantize(experts[2], 1, 4), expected[2, 1:4])


def test_ollamas_first_mxfp4_keeps_neighbours_in_one_byte(tmp_path):
    kind = gguf.GGMLQuantizationType.MXFP4
    data = random_blocks(kind, (OUTPUTS, INPUTS), np.random.default_rng(0))
    blocks = data.reshape(-1, 17).copy()
    codes = np.hstack([blocks[:, 1:] & 15, blocks[:, 1:] >> 4])
    blocks[:, 1:] = codes[:, 0::2] | codes[:, 1::2] << 4
    matrix = GgufMatrix(stored(tmp_path, blocks, TYPE_NAMES[4], (OUTPUTS, INPUTS)), (OUTPUTS, INPUTS))
    np.testing.assert_array_equal(dequantize(matrix), gguf.dequantize(data, kind))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Q2_K", "4-bit (widened from 2-bit)"),
        ("Q3_K", "4-bit (widened from 3-bit)"),
        ("Q5_K", "8-bit (widened from 5-bit)"),
        ("Q6_K", "8-bit (widened from 6-bit)"),
        *((name, "4-bit as stored") for name in ("IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4")),
    ],
)
def test_a_type_says_whether_it_is_widened(name, text):
    assert storage_text(BLOCK_TYPES[name].form_of_rows(INPUTS)) == text


@pytest.mark.parametrize("name", ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"])
def test_types_with_codebooks_are_refused_by_name(tmp_path, name):
    tensor = stored(tmp_path, np.zeros(1), TYPE_NAMES[gguf.GGMLQuantizationType[name]], (EXPERTS, OUTPUTS, INPUTS))
    with pytest.raises(CheckpointError, match=f"tensor experts is of type {name}, which is not supported"):
        expert_matrices(tensor, EXPERTS, (OUTPUTS, INPUTS))
