import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from headrace.backends.cpu import heavy_units
from headrace.models.blocks import Block
from tests.support.backends.native import backend_logits, cpu_backend, model_logits
from tests.support.backends.parts import TOKENS, Parts, backend_of
from tests.support.models.checkpoint_tools import edit_tensors, relative_error
from tests.support.models.tiny_models import write_tiny_model

IDS = list(range(3, 60))
MLP = "model.layers.0.mlp"


def with_cancelling_units(folder, dtype):
    """Units 5 and 200 are huge and opposite: exactly computed, they add nothing."""
    tensors = load_file(write_tiny_model(folder) / "model.safetensors")
    gate, up, down = (tensors[f"{MLP}.{name}_proj.weight"] for name in ("gate", "up", "down"))
    gate[5], up[5] = 30 * gate[5], 30 * up[5]
    gate[200], up[200], down[:, 200] = gate[5], 2 * up[5], -down[:, 5] / 2
    edit_tensors(folder, {name: tensor.to(dtype) for name, tensor in tensors.items()})
    return folder


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_heavy_units_that_cancel_do_not_spoil_int8(tmp_path, dtype, instruction_set, monkeypatch):
    folder = with_cancelling_units(tmp_path, dtype)
    exact = model_logits(folder, IDS, quantization="none")
    error = relative_error(model_logits(folder, IDS), exact)
    monkeypatch.setattr(heavy_units, "HEAVY", np.inf)
    assert error < 0.1 < relative_error(model_logits(folder, IDS), exact)  # about 0.04 and 0.3


def test_a_heavy_unit_is_moved_and_not_dropped(tmp_path):
    tensors = load_file(write_tiny_model(tmp_path) / "model.safetensors")
    without = model_logits(tmp_path, IDS, quantization="none")
    for name in ("gate", "up"):
        tensors[f"{MLP}.{name}_proj.weight"][7] *= 30
    tensors[f"{MLP}.down_proj.weight"][:, 7] /= 100  # or it would amplify the error of every earlier matrix
    edit_tensors(tmp_path, tensors)
    exact = model_logits(tmp_path, IDS, quantization="none")
    assert np.linalg.norm(model_logits(tmp_path, IDS) - exact) < 0.5 * np.linalg.norm(without - exact)  # about 0.2
    assert cpu_backend(tmp_path).info.description.startswith("weights int8 (from float32), ")


def make_two_units_cancel(mlp, first, second):
    """They become equal and huge, biases too, and `down` takes one from the other but for a little."""
    for linear in filter(None, (mlp.gate, mlp.up)):
        growth = 30 if mlp.gate else 900
        linear.weight.rows[[first, second]] = growth * linear.weight.rows[first]
        linear.bias[[first, second]] = growth * linear.bias[first]
    down = mlp.down.weight.rows
    down[:, second] = -0.999 * down[:, first]


@pytest.mark.parametrize("kind", ["biased", "ungated", "experts"])
def test_heavy_units_are_kept_exact_in_every_kind_of_mlp(kind, instruction_set, monkeypatch):
    parts = Parts()
    if kind == "experts":  # one with none, and two with different numbers
        body = parts.experts(count=3)
        make_two_units_cancel(body.experts[1], 5, 90)
        make_two_units_cancel(body.experts[2], 7, 80)
        make_two_units_cancel(body.experts[2], 8, 70)
    else:
        body = parts.mlp("gelu", gated=kind == "biased")
        make_two_units_cancel(body, 5, 90)
    model = parts.model(Block(parts.rms(), body), Block(parts.rms(), parts.attention()))
    exact = backend_logits(backend_of(model, quantization="none"), TOKENS)
    error = relative_error(backend_logits(backend_of(model), TOKENS), exact)
    monkeypatch.setattr(heavy_units, "HEAVY", np.inf)
    assert error < 0.03 < relative_error(backend_logits(backend_of(model), TOKENS), exact) / 3
