"""Looking into checkpoints and tampering with them."""

import json

import numpy as np
from safetensors.torch import load_file, save_file

from headrace.checkpoints.weights import QuantizedRows, multiplier_values, row_type, to_float32
from headrace.models.blocks import Attention


def dequantize(matrix, start=0, stop=None):
    """The numbers that rows of a matrix stand for, by the definitions in weights.py, which it also checks."""
    stop = matrix.shape[0] if stop is None else stop
    rows, form, inputs = matrix.read(start, stop), matrix.form, matrix.shape[1]
    if not isinstance(rows, QuantizedRows):
        assert rows.dtype == row_type(form).replace("bfloat16", "uint16") and rows.flags.c_contiguous
        return to_float32(rows)
    assert rows.codes.dtype == np.uint8 and rows.codes.flags.c_contiguous and rows.codes.max() < 1 << form.bits
    assert (rows.offset is None) == (form.offset is None)
    groups = np.arange(inputs) // form.group_size if matrix.group_index() is None else matrix.group_index()

    def expand(factor, form):
        assert factor.base.dtype == form.dtype and factor.base.flags.c_contiguous
        assert factor.base.shape == (stop - start, groups.max() // form.span + 1)
        assert (factor.multiplier is not None) == form.has_multiplier
        base = factor.base.astype(np.float32)[:, groups // form.span]
        if factor.multiplier is None:
            return base
        assert factor.multiplier.dtype == np.int8 and factor.multiplier.flags.c_contiguous
        return base * multiplier_values(factor.multiplier, form.multiplier_type)[:, groups]

    weights = expand(rows.scale, form.scale) * form.values[rows.codes]
    return weights - expand(rows.offset, form.offset) if form.offset else weights


def projections(model):
    """The `Linear`s of a model's blocks, by the names that transformers gives them."""
    found = {}
    for index, block in enumerate(model.bodies):
        if isinstance(block, Attention):
            part = "self_attn"
            linears = {"q": block.query, "k": block.key_values.key, "v": block.key_values.value, "o": block.output}
        else:
            part = "mlp"
            linears = {"gate": block.gate, "up": block.up, "down": block.down}
        found |= {f"model.layers.{index // 2}.{part}.{name}_proj": linear for name, linear in linears.items()}
    return found


def assert_holds_weights_of(model, reference):
    """Every projection equals that of the transformers model `reference`, read whole or from any row."""
    for name, linear in projections(model).items():
        expected = reference.get_submodule(name)
        weight = expected.weight.float().numpy()
        np.testing.assert_array_equal(dequantize(linear.weight), weight, err_msg=name)
        np.testing.assert_array_equal(dequantize(linear.weight, 3, 45), weight[3:45], err_msg=name)
        np.testing.assert_array_equal(linear.bias, None if expected.bias is None else expected.bias.float().numpy())


def relative_error(actual, expected):
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def edit_json(path, *, remove=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in remove} | changes))


def edit_tensors(folder, changes):
    """Replaces tensors of a folder's model; None removes one."""
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.contiguous().clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", metadata={"format": "pt"})
