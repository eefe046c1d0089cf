"""`load_format="dummy"`: a model runs from its config.json alone."""

import json

import numpy as np
import pytest

from benchmarks.gpu.setting import GPTQ_INT4
from headrace.checkpoints import dummy
from headrace.config import EngineConfig
from headrace.errors import CheckpointError, ConfigError
from headrace.models.load import load_model
from tests.support.backends.torch_backend import step_logprobs, torch_backend
from tests.support.models.checkpoint_tools import dequantize
from tests.support.models.tiny_models import DEFAULTS, VOCAB_SIZE

FORMATS = {
    "bfloat16": {"torch_dtype": "bfloat16"},
    "4-bit": GPTQ_INT4,
    "8-bit": {"quantization_config": {"quant_method": "gptq", "bits": 8}},
    "4-bit as stored": {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 32}},
}


def write_config(folder, settings):
    (folder / "config.json").write_text(json.dumps(DEFAULTS | {"model_type": "qwen2"} | settings))
    return folder


@pytest.mark.parametrize("name", FORMATS)
def test_the_device_fills_weights_that_keep_a_deep_model_s_logits_in_scale(monkeypatch, tmp_path, device, name):
    monkeypatch.setattr(dummy._RandomMatrix, "read", lambda *_: pytest.fail("the host made weights"))
    folder = write_config(tmp_path, FORMATS[name] | {"num_hidden_layers": 8})
    backend = torch_backend(folder, device, load_format="dummy", dtype="bfloat16")
    assert name in backend.info.description
    assert 0.5 < step_logprobs(backend, list(range(20)), VOCAB_SIZE).std() < 2


@pytest.mark.parametrize("name", FORMATS)
def test_the_host_makes_matrices_that_keep_the_scale_of_their_input(tmp_path, name):
    for matrix in load_model(write_config(tmp_path, FORMATS[name]), "dummy").matrices:
        assert np.linalg.norm(dequantize(matrix), axis=1).mean() == pytest.approx(1, abs=0.05)


def test_what_cannot_be_made_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="'bitsandbytes' is not supported"):
        load_model(write_config(tmp_path, {"quantization_config": {"quant_method": "bitsandbytes"}}), "dummy")
    with pytest.raises(CheckpointError, match="needs a folder"):
        load_model(tmp_path / "config.json", "dummy")
    with pytest.raises(ConfigError, match="load_format must be one of"):
        EngineConfig(model="m", load_format="random")
