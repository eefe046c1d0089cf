"""GGUF's quantised types. Each stores a row as a run of blocks, and unpacks here with no rounding.

NumPy is slow over short inner axes, so runs of bytes move as single opaque elements and bits shift in whole arrays.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.float4 import Float4, float4_form, float4_rows
from headrace.checkpoints.weights import Factor, FactorForm, QuantizedForm, QuantizedRows

# Types that are not supported are here too, so that an error can name them.
TYPE_NAMES = {
    0: "float32", 1: "float16", 2: "Q4_0", 3: "Q4_1", 4: "MXFP4 (Ollama's)", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0",
    10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS",
    19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 29: "IQ1_M", 30: "bfloat16", 34: "TQ1_0",
    35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0", 42: "Q2_0",
}  # fmt: skip

_Blocks = NDArray[np.void]  # [rows, blocks], with named fields
_Bytes = NDArray[np.uint8]  # [rows, bytes]


@dataclass(frozen=True)
class BlockType:
    weights: int  # in one block
    layout: np.dtype[Any]
    form: QuantizedForm | Float4
    unpack: Callable[[_Blocks], QuantizedRows]

    def form_of_rows(self, inputs: int) -> QuantizedForm:
        return self.form if isinstance(self.form, QuantizedForm) else float4_form(self.form, inputs)


def _field(blocks: _Blocks, name: str) -> _Bytes:
    return np.ascontiguousarray(blocks[name]).view(np.uint8)


def _split_bytes(packed: _Bytes, bits: int, run: int) -> _Bytes:
    """For each `run` bytes: the lowest `bits` bits of all of them, then the next `bits` bits, and so on."""
    words = packed.view(f"u{min(run, 8)}")
    word = words.dtype.type
    runs = np.dtype(f"V{run}")
    mask = word(np.iinfo(word).max // 0xFF * ((1 << bits) - 1))
    result = np.empty((len(packed), packed.shape[1] // run, 8 // bits), runs)
    part = np.empty_like(words)
    for index in range(8 // bits):
        np.right_shift(words, word(index * bits), out=part)
        part &= mask
        result[:, :, index] = part.view(runs)
    return result.reshape(len(packed), -1).view(np.uint8)


def _join_high_bits(nibbles: _Bytes, high: _Bytes) -> _Bytes:
    high *= 16
    nibbles |= high
    return nibbles


def _unpack_q8_0(blocks: _Blocks) -> QuantizedRows:
    codes = _field(blocks, "codes")
    codes ^= 0x80  # from two's complement
    return QuantizedRows(codes, Factor(blocks["scale"].copy()))


def _unpack_nibbles(blocks: _Blocks) -> QuantizedRows:
    fields = blocks.dtype.names or ()
    codes = _split_bytes(_field(blocks, "nibbles"), bits=4, run=16)
    if "high" in fields:
        codes = _join_high_bits(codes, np.unpackbits(_field(blocks, "high"), axis=1, bitorder="little"))
    offset = Factor(-blocks["minimum"]) if "minimum" in fields else None
    return QuantizedRows(codes, Factor(blocks["scale"].copy()), offset)


def _unpack_q4_k_or_q5_k(blocks: _Blocks) -> QuantizedRows:
    codes = _split_bytes(_field(blocks, "nibbles"), bits=4, run=32)
    if "high" in (blocks.dtype.names or ()):
        codes = _join_high_bits(codes, _split_bytes(_field(blocks, "high"), bits=1, run=32))

    def multipliers(head: NDArray[Any], tail: NDArray[Any]) -> NDArray[np.int8]:
        """Eight of 6 bits. Four lie in the bytes of `head`; the other four have their top two bits above those."""
        words = np.stack([head & 0x3F3F3F3F, tail & 0x0F0F0F0F | (head >> 2) & 0x30303030], axis=-1)
        return words.reshape(len(blocks), -1).view(np.int8)

    scale = Factor(blocks["scale"].copy(), multipliers(blocks["scale_head"], blocks["tails"]))
    offset = Factor(blocks["offset"].copy(), multipliers(blocks["offset_head"], blocks["tails"] >> 4))
    return QuantizedRows(codes, scale, offset)


def _unpack_q6_k(blocks: _Blocks) -> QuantizedRows:
    nibbles = _split_bytes(_field(blocks, "nibbles"), bits=4, run=64)
    codes = _join_high_bits(nibbles, _split_bytes(_field(blocks, "high"), bits=2, run=32))
    return QuantizedRows(codes, Factor(blocks["scale"].copy(), _field(blocks, "multipliers").view(np.int8)))


def _unpack_q2_k(blocks: _Blocks) -> QuantizedRows:
    multipliers = _field(blocks, "multipliers")
    scale = Factor(blocks["scale"].copy(), (multipliers & 0x0F).view(np.int8))
    offset = Factor(blocks["offset"].copy(), (multipliers >> 4).view(np.int8))
    return QuantizedRows(_split_bytes(_field(blocks, "low"), bits=2, run=32), scale, offset)


def _unpack_q3_k(blocks: _Blocks) -> QuantizedRows:
    codes = _split_bytes(_field(blocks, "high"), bits=1, run=32)
    codes *= 4
    codes |= _split_bytes(_field(blocks, "low"), bits=2, run=32)
    return QuantizedRows(codes, _six_bit_scales(blocks, low_run=8, high_run=4))


def _unpack_iq4_xs(blocks: _Blocks) -> QuantizedRows:
    codes = _split_bytes(_field(blocks, "nibbles"), bits=4, run=16)
    return QuantizedRows(codes, _six_bit_scales(blocks, low_run=1, high_run=1))


def _six_bit_scales(blocks: _Blocks, low_run: int, high_run: int) -> Factor:
    low = _split_bytes(_field(blocks, "multipliers_low"), bits=4, run=low_run)
    high = _split_bytes(_field(blocks, "multipliers_high"), bits=2, run=high_run)
    return Factor(blocks["scale"].copy(), _join_high_bits(low, high).view(np.int8) - np.int8(32))


def _unpack_mxfp4(blocks: _Blocks) -> QuantizedRows:
    return float4_rows(_split_bytes(_field(blocks, "nibbles"), bits=4, run=16), _field(blocks, "exponent"))


def _unpack_ollama_mxfp4(blocks: _Blocks) -> QuantizedRows:
    """It came before llama.cpp's type, and keeps neighbouring inputs in one byte, as safetensors files do."""
    return float4_rows(_split_bytes(_field(blocks, "nibbles"), bits=4, run=1), _field(blocks, "exponent"))


def _unpack_nvfp4(blocks: _Blocks) -> QuantizedRows:
    scale_bytes = _field(blocks, "scales")
    scale_bytes &= 0x7F
    scale_bytes[scale_bytes == 0x7F] = 0  # llama.cpp reads NaN as 0
    return float4_rows(_split_bytes(_field(blocks, "nibbles"), bits=4, run=8), scale_bytes)


def _layout(**fields: str) -> np.dtype[Any]:
    return np.dtype(list(fields.items()))


_HALF = FactorForm("float16")
_HALF_FOR_8 = FactorForm("float16", span=8, has_multiplier=True)
_HALF_FOR_16 = FactorForm("float16", span=16, has_multiplier=True)
_IQ4_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_K_FACTORS = {"scale": "f2", "offset": "f2", "scale_head": "u4", "offset_head": "u4", "tails": "u4"}

BLOCK_TYPES = {
    "Q8_0": BlockType(
        weights=32,
        layout=_layout(scale="f2", codes="V32"),
        form=QuantizedForm(bits=8, zero=128, group_size=32, scale=_HALF),
        unpack=_unpack_q8_0,
    ),
    "Q4_0": BlockType(
        weights=32,
        layout=_layout(scale="f2", nibbles="V16"),
        form=QuantizedForm(bits=4, zero=8, group_size=32, scale=_HALF),
        unpack=_unpack_nibbles,
    ),
    "Q4_1": BlockType(
        weights=32,
        layout=_layout(scale="f2", minimum="f2", nibbles="V16"),
        form=QuantizedForm(bits=4, zero=0, group_size=32, scale=_HALF, offset=_HALF),
        unpack=_unpack_nibbles,
    ),
    "Q5_0": BlockType(
        weights=32,
        layout=_layout(scale="f2", high="u4", nibbles="V16"),
        form=QuantizedForm(bits=8, zero=16, group_size=32, scale=_HALF, stored_bits=5),
        unpack=_unpack_nibbles,
    ),
    "Q5_1": BlockType(
        weights=32,
        layout=_layout(scale="f2", minimum="f2", high="u4", nibbles="V16"),
        form=QuantizedForm(bits=8, zero=0, group_size=32, scale=_HALF, offset=_HALF, stored_bits=5),
        unpack=_unpack_nibbles,
    ),
    "Q2_K": BlockType(
        weights=256,
        layout=_layout(multipliers="V16", low="V64", scale="f2", offset="f2"),
        form=QuantizedForm(bits=4, zero=0, group_size=16, scale=_HALF_FOR_16, offset=_HALF_FOR_16, stored_bits=2),
        unpack=_unpack_q2_k,
    ),
    "Q3_K": BlockType(
        weights=256,
        layout=_layout(high="V32", low="V64", multipliers_low="V8", multipliers_high="V4", scale="f2"),
        form=QuantizedForm(bits=4, zero=4, group_size=16, scale=_HALF_FOR_16, stored_bits=3),
        unpack=_unpack_q3_k,
    ),
    "Q4_K": BlockType(
        weights=256,
        layout=_layout(**_K_FACTORS, nibbles="V128"),
        form=QuantizedForm(bits=4, zero=0, group_size=32, scale=_HALF_FOR_8, offset=_HALF_FOR_8),
        unpack=_unpack_q4_k_or_q5_k,
    ),
    "Q5_K": BlockType(
        weights=256,
        layout=_layout(**_K_FACTORS, high="V32", nibbles="V128"),
        form=QuantizedForm(bits=8, zero=0, group_size=32, scale=_HALF_FOR_8, offset=_HALF_FOR_8, stored_bits=5),
        unpack=_unpack_q4_k_or_q5_k,
    ),
    "Q6_K": BlockType(
        weights=256,
        layout=_layout(nibbles="V128", high="V64", multipliers="V16", scale="f2"),
        form=QuantizedForm(bits=8, zero=32, group_size=16, scale=_HALF_FOR_16, stored_bits=6),
        unpack=_unpack_q6_k,
    ),
    "IQ4_NL": BlockType(
        weights=32,
        layout=_layout(scale="f2", nibbles="V16"),
        form=QuantizedForm(bits=4, zero=0, group_size=32, scale=_HALF, table=_IQ4_TABLE),
        unpack=_unpack_nibbles,
    ),
    "IQ4_XS": BlockType(
        weights=256,
        layout=_layout(scale="f2", multipliers_high="V2", multipliers_low="V4", nibbles="V128"),
        form=QuantizedForm(bits=4, zero=0, group_size=32, scale=_HALF_FOR_8, table=_IQ4_TABLE),
        unpack=_unpack_iq4_xs,
    ),
    "MXFP4": BlockType(
        weights=32,
        layout=_layout(exponent="u1", nibbles="V16"),
        form="MXFP4",
        unpack=_unpack_mxfp4,
    ),
    "MXFP4 (Ollama's)": BlockType(
        weights=32,
        layout=_layout(exponent="u1", nibbles="V16"),
        form="MXFP4",
        unpack=_unpack_ollama_mxfp4,
    ),
    "NVFP4": BlockType(
        weights=64,
        layout=_layout(scales="V4", nibbles="V32"),
        form="NVFP4",
        unpack=_unpack_nvfp4,
    ),
}
