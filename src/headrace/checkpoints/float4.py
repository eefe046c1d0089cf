"""MXFP4 and NVFP4: each weight is a 4-bit float (E2M1), and each group of them has a scale of one byte."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.weights import Factor, FactorForm, QuantizedForm, QuantizedRows

Float4 = Literal["MXFP4", "NVFP4"]

GROUP_SIZES: dict[Float4, int] = {"MXFP4": 32, "NVFP4": 16}
_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # whole numbers; the scales are halved


def float4_form(kind: Float4, inputs: int) -> QuantizedForm:
    group_size = GROUP_SIZES[kind]
    groups = -(-inputs // group_size)
    scale = FactorForm("float32", groups, has_multiplier=True, multiplier_type="e8m0" if kind == "MXFP4" else "e4m3")
    return QuantizedForm(bits=4, zero=0, group_size=group_size, scale=scale, table=_TWICE_E2M1)


def float4_rows(codes: NDArray[np.uint8], scale_bytes: NDArray[np.uint8], gain: float = 1.0) -> QuantizedRows:
    base = np.full((len(codes), 1), gain / 2, np.float32)
    return QuantizedRows(codes, Factor(base, scale_bytes.view(np.int8)))
