"""Random matrices in memory, in each form that the CPU kernels read."""

from dataclasses import dataclass

import numpy as np

from headrace.backends.cpu import kernels
from headrace.backends.cpu.weights import Weights
from headrace.checkpoints.weights import Factor, FactorForm, QuantizedForm, QuantizedRows, multiplier_values, to_float32

HALF, FULL, SPANNED = FactorForm("float16"), FactorForm("float32"), FactorForm("float16", 8, True)
FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
UNEVEN = (-127, -100, -81, -60, -44, -30, -17, -5, 2, 11, 29, 40, 58, 77, 99, 127)
QUANTIZED = {
    "q8_0": QuantizedForm(8, 128, 32, HALF),
    "q4_0": QuantizedForm(4, 8, 32, HALF),
    "q5_1": QuantizedForm(8, 0, 32, HALF, HALF),
    "q4_k": QuantizedForm(4, 0, 32, SPANNED, SPANNED),
    "q6_k": QuantizedForm(8, 32, 16, FactorForm("float16", 16, True)),
    "4-bit groups of 128": QuantizedForm(4, 8, 128, FULL, FactorForm("float32", 1, True)),
    "4-bit groups of 16": QuantizedForm(4, 8, 16, HALF, HALF),
    "4-bit groups of 24": QuantizedForm(4, 8, 24, HALF),
    "mxfp4": QuantizedForm(4, 0, 32, FactorForm("float32", 16, True, "e8m0"), table=FLOAT4),
    "nvfp4": QuantizedForm(4, 0, 16, FactorForm("float32", 32, True, "e4m3"), table=FLOAT4),
    "a table of bytes": QuantizedForm(4, 0, 32, SPANNED, table=UNEVEN),
    "a table of bytes in groups of 16": QuantizedForm(4, 0, 16, HALF, table=UNEVEN),
    "shuffled groups": QuantizedForm(4, 8, 64, HALF, HALF),
}
MULTIPLIER_BYTES = {"int8": (-128, 128), "e8m0": (124, 131), "e4m3": (0, 127)}
FORMS = ["float32", "float16", "bfloat16", "int8", *QUANTIZED]


@dataclass(eq=False)
class MemoryMatrix:
    shape: tuple
    form: object
    rows: object
    groups: object = None
    values: object = None  # the weights that it stands for, in float64

    def group_index(self):
        return self.groups

    def read(self, start, stop):
        if isinstance(self.rows, np.ndarray):
            return self.rows[start:stop]
        assert (start, stop) == (0, self.shape[0])
        return self.rows


def random_factor(rng, form, outputs, groups):
    """The factor as it is stored, and its value for each (output, group)."""
    base = rng.uniform(-0.02, 0.02, (outputs, -(-groups // form.span))).astype(form.dtype)
    values = base.astype(float).repeat(form.span, axis=1)[:, :groups]
    if not form.has_multiplier:
        return Factor(base), values
    multiplier = rng.integers(*MULTIPLIER_BYTES[form.multiplier_type], (outputs, groups)).astype(np.int8)
    return Factor(base, multiplier), values * multiplier_values(multiplier, form.multiplier_type)


def stored_matrix(name, shape, rng):
    if form := QUANTIZED.get(name):
        groups = np.arange(shape[1], dtype=np.int32) // form.group_size
        if name == "shuffled groups":
            rng.shuffle(groups)
        codes = rng.integers(0, 1 << form.bits, shape, np.uint8)
        scale, scales = random_factor(rng, form.scale, shape[0], groups.max() + 1)
        offset, offsets = random_factor(rng, form.offset, *scales.shape) if form.offset else (None, 0 * scales)
        values = scales[:, groups] * form.values[codes] - offsets[:, groups]
        group_index = groups if name == "shuffled groups" else None
        return MemoryMatrix(shape, form, QuantizedRows(codes, scale, offset), group_index, values)
    dtype = "bfloat16" if name == "int8" else name
    rows = rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(shape[1]))
    rows = (rows.view(np.uint32) >> 16).astype(np.uint16) if dtype == "bfloat16" else rows.astype(dtype)
    return MemoryMatrix(shape, dtype, rows, values=to_float32(rows).astype(float))


def loaded(matrices, keep_floats=False, exact=()):
    weights = Weights(matrices, keep_floats, exact)
    weights.load(1, lambda done, total: None)
    return weights


def buffer_of(values):
    buffer = kernels.Buffer(*values.shape)
    buffer.array()[:] = values
    return buffer
