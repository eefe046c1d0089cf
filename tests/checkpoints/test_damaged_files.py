"""However one of a model's files is damaged, the model opens or one line says what is wrong."""

import json

import gguf
import pytest
from hypothesis import given, settings

from headrace.checkpoints.text_assets import load_text_assets
from headrace.errors import CheckpointError
from headrace.models.load import load_model
from headrace.text.encoder import Encoder
from headrace.text.vocabulary import Vocabulary
from tests.support.models.checkpoint_tools import edit_json, projections
from tests.support.models.gguf_models import write_gguf
from tests.support.models.quantized_models import write_awq, write_compressed_tensors, write_gptq
from tests.support.models.tiny_models import tiny_model, tiny_tokenizer
from tests.support.servers.mutations import damaged_bytes, damaged_json

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 1024}
WRITERS = {
    "plain": lambda folder, model: (
        model.save_pretrained(folder) or edit_json(folder / "config.json", rope_parameters=YARN)
    ),
    "gptq": lambda folder, model: write_gptq(folder, model, sym=False, desc_act=True),
    "awq": write_awq,
    "compressed-tensors": lambda folder, model: write_compressed_tensors(folder, model, "W4A16"),
    "fp8": lambda folder, model: write_compressed_tensors(folder, model, "FP8_BLOCK", scale_dtype=None),
    "nvfp4": lambda folder, model: write_compressed_tensors(folder, model, "NVFP4", scale_dtype=None),
}
efforts = pytest.mark.parametrize("examples", [60, pytest.param(600, marks=pytest.mark.full)])


def write(folder, kind):
    WRITERS[kind](folder, tiny_model("qwen2", num_hidden_layers=1))
    tiny_tokenizer().save_pretrained(folder)
    return folder


def read_weights(path):
    model = load_model(path)
    for matrix in (model.embedding.tokens, *(linear.weight for linear in projections(model).values())):
        matrix.read(0, matrix.shape[0])
        matrix.group_index()


def read_text(path):
    tokenizer = load_text_assets(path).tokenizer
    Vocabulary(tokenizer)
    Encoder(tokenizer).encode("The river")


def check_versions(path, file, versions, examples, *readers):
    def read_all():
        for read in readers:
            read(path)

    read_all()
    refusals = []

    @settings(max_examples=examples)
    @given(versions)
    def check(content):
        file.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        try:
            read_all()
        except CheckpointError as error:
            assert "\n" not in str(error)
            refusals.append(error)

    check()
    assert refusals


@efforts
@pytest.mark.parametrize("kind", WRITERS)
def test_settings(tmp_path, kind, examples):
    file = write(tmp_path, kind) / "config.json"
    valid = json.loads(file.read_text())
    versions = damaged_json(valid)
    if "quantization_config" in valid:
        versions = damaged_json(valid["quantization_config"]).map(lambda own: valid | {"quantization_config": own})
    check_versions(tmp_path, file, versions, examples, read_weights)


@pytest.mark.parametrize("value", [r'"\ud800"', "[" * 100_000, "9" * 5000], ids=["surrogate", "nesting", "digits"])
def test_a_setting_that_upsets_the_json_libraries(tmp_path, value):
    (tmp_path / "config.json").write_text(f'{{"eos_token_id": {value}}}')
    with pytest.raises(CheckpointError, match=r"config\.json"):
        load_text_assets(tmp_path)


@efforts
@pytest.mark.parametrize("kind", WRITERS)
def test_a_safetensors_header(tmp_path, kind, examples):
    file = write(tmp_path, kind) / "model.safetensors"
    valid = file.read_bytes()
    start = 8 + int.from_bytes(valid[:8], "little")

    def with_header(header):
        text = json.dumps(header).encode()
        return len(text).to_bytes(8, "little") + text + valid[start:]

    versions = damaged_json(json.loads(valid[8:start])).map(with_header) | damaged_bytes(valid, start)
    check_versions(tmp_path, file, versions, examples, read_weights)


@efforts
@pytest.mark.parametrize("name", ["tokenizer_config.json", "generation_config.json", "tokenizer.json"])
def test_a_text_asset(tmp_path, name, examples):
    file = write(tmp_path, "plain") / name
    valid = json.loads(file.read_text())
    model = {"model": valid.pop("model")} if "model" in valid else {}  # its thousand entries would draw all the damage
    versions = damaged_json(valid).map(lambda own: own | model) | damaged_bytes(file.read_bytes())
    check_versions(tmp_path, file, versions, examples, read_text)


@efforts
def test_a_gguf_header(tmp_path, examples):
    file = write_gguf(tmp_path / "model.gguf", tiny_model(num_hidden_layers=1), "Q4_0")
    valid = file.read_bytes()
    versions = damaged_bytes(valid, 700) | damaged_bytes(valid, gguf.GGUFReader(file).data_offset)
    check_versions(file, file, versions, examples, read_weights, read_text)
