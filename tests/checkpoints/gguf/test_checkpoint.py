import random

import gguf
import numpy as np
import pytest

from headrace.checkpoints.gguf.checkpoint import GgufCheckpoint
from headrace.checkpoints.text_assets import load_text_assets
from headrace.errors import CheckpointError
from headrace.models.load import DIALECTS, load_model
from tests.support.models.checkpoint_tools import assert_holds_weights_of, dequantize
from tests.support.models.gguf_models import smollm2_gguf, write_gguf
from tests.support.models.tiny_models import tiny_model

KINDS = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 1}  # K-quants need 256


@pytest.fixture
def small(tmp_path):
    return write_gguf(tmp_path / "small.gguf", tiny_model(num_hidden_layers=1), "Q4_0")


@pytest.mark.parametrize("kind", KINDS)
def test_each_type_equals_what_the_gguf_library_unpacks(tmp_path, kind):
    reference = tiny_model(attention_bias=True, **WIDE)
    model = load_model(write_gguf(tmp_path / "model.gguf", reference, kind))
    assert_holds_weights_of(model, reference)
    np.testing.assert_array_equal(dequantize(model.embedding.tokens), reference.model.embed_tokens.weight)
    if kind.startswith("Q"):
        assert model.embedding.tokens.form.bits == (4 if kind.startswith("Q4") else 8)


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3"])
def test_qwen_rows_stay_in_their_stored_order(tmp_path, architecture):
    reference = tiny_model(architecture)
    assert_holds_weights_of(load_model(write_gguf(tmp_path / "model.gguf", reference)), reference)


@pytest.mark.parametrize("tied", [True, False])
def test_a_missing_output_layer_means_tied_embeddings(tmp_path, tied):
    model = load_model(write_gguf(tmp_path / "model.gguf", tiny_model(tie_word_embeddings=tied)))
    assert (model.head.weight is model.embedding.tokens) == tied


def test_a_split_model_needs_all_its_parts_under_their_names(tmp_path):
    reference = tiny_model()
    write_gguf(tmp_path / "model.gguf", reference, "Q8_0", split_max_tensors=8)
    first, second, _ = sorted(tmp_path.iterdir())
    assert_holds_weights_of(load_model(first), reference)
    second.unlink()
    with pytest.raises(CheckpointError, match=r"model-00002-of-00003\.gguf is missing"):
        load_model(first)
    with pytest.raises(CheckpointError, match="is a part of a split model"):
        load_model(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"llama.expert_count": 8}, r"blk\.0\.ffn_gate_inp\.weight is missing"),
        ({"llama.rope.scaling.type": "spiral"}, "'spiral' is not supported"),
        ({"llama.rope.dimension_count": 16}, "only a part of each head"),
        ({"llama.block_count": 3}, r"blk\.2\.attn_norm\.weight is missing"),
        ({"llama.feed_forward_length": 512}, r"ffn_gate\.weight has shape \[256, 128\]"),
    ],
)
def test_a_model_that_would_be_misread_is_refused(tmp_path, metadata, message):
    with pytest.raises(CheckpointError, match=f"model.gguf.*{message}"):
        load_model(write_gguf(tmp_path / "model.gguf", tiny_model(), metadata=metadata))


def test_an_unsupported_type_is_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"model\.gguf: tensor \S+ is of type TQ2_0"):
        load_model(write_gguf(tmp_path / "model.gguf", tiny_model(**WIDE), "TQ2_0"))


@pytest.mark.parametrize("length", [6, 30, 1000, 5000, 50_000, -1])
def test_a_file_cut_off_anywhere_says_so(small, length):
    small.write_bytes(small.read_bytes()[:length])
    with pytest.raises(CheckpointError, match=r"small\.gguf is cut off"):
        load_model(small)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not a GGUF file"),
        (b"<!DOCTYPE html>", "is not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (b"GGUF\0\0\0\3", "only little-endian"),
    ],
)
@pytest.mark.parametrize("load", [load_model, load_text_assets])
def test_another_kind_of_file_is_named_for_what_it_is(tmp_path, load, content, message):
    (tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(CheckpointError, match=f"model.gguf.* {message}"):
        load(tmp_path / "model.gguf")


def test_a_damaged_header_raises_nothing_but_checkpoint_errors(small):
    original, header_size, rng = small.read_bytes(), gguf.GGUFReader(small).data_offset, random.Random(0)
    refused = 0
    for _ in range(400):
        damaged = bytearray(original)
        damaged[rng.choice([rng.randrange(600), rng.randrange(header_size), header_size - rng.randrange(900)])] ^= (
            1 << rng.randrange(8)
        )
        small.write_bytes(damaged)
        try:
            load_model(small).head.weight.read(0, 32)
            load_text_assets(small)
        except CheckpointError as error:
            assert "\n" not in str(error) and str(small) in str(error)
            refused += 1
    assert refused > 100


@pytest.mark.full
@pytest.mark.parametrize("kind", ["bf16", "Q8_0", "Q4_0", "Q4_K_M"])
def test_files_from_llama_quantize_equal_what_the_gguf_library_unpacks(kind):
    path = smollm2_gguf(kind)
    checkpoint = GgufCheckpoint(path, DIALECTS)
    matrices = [tensor for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) == 2]
    assert len(matrices) == 211
    for tensor in matrices:
        expected = gguf.dequantize(tensor.data, tensor.tensor_type)
        matrix = checkpoint.matrix(tensor.name.removesuffix(".weight"), *expected.shape)
        np.testing.assert_array_equal(dequantize(matrix), expected, err_msg=tensor.name)
