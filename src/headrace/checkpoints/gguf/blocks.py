"""GGUF's quantised types. Each stores a row as a run of blocks, and unpacks here with no rounding.

NumPy is slow over short inner axes, so runs of bytes move as single opaque elements and bits shift in whole arrays.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.weights import Factor, FactorForm, QuantizedForm, QuantizedRows

_Blocks = NDArray[np.void]  # [rows, blocks], with named fields
_Bytes = NDArray[np.uint8]  # [rows, bytes]


@dataclass(frozen=True)
class BlockType:
    weights: int  # in one block
    layout: np.dtype[Any]
    form: QuantizedForm
    unpack: Callable[[_Blocks], QuantizedRows]


def _field(blocks: _Blocks, name: str) -> _Bytes:
    return np.ascontiguousarray(blocks[name]).view(np.uint8)


def _split_bytes(packed: _Bytes, bits: int, run: int) -> _Bytes:
    """For each `run` bytes: the lowest `bits` bits of all of them, then the next `bits` bits, and so on."""
    words = packed.view(np.uint64)
    runs = np.dtype(f"V{run}")
    mask = np.uint64(0x0101010101010101 * ((1 << bits) - 1))
    result = np.empty((len(packed), packed.shape[1] // run, 8 // bits), runs)
    part = np.empty_like(words)
    for index in range(8 // bits):
        np.right_shift(words, np.uint64(index * bits), out=part)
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


def _unpack_q4_or_q5(blocks: _Blocks) -> QuantizedRows:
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


def _layout(**fields: str) -> np.dtype[Any]:
    return np.dtype(list(fields.items()))


_HALF = FactorForm("float16")
_HALF_FOR_8 = FactorForm("float16", span=8, has_multiplier=True)
_HALF_FOR_16 = FactorForm("float16", span=16, has_multiplier=True)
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
        unpack=_unpack_q4_or_q5,
    ),
    "Q4_1": BlockType(
        weights=32,
        layout=_layout(scale="f2", minimum="f2", nibbles="V16"),
        form=QuantizedForm(bits=4, zero=0, group_size=32, scale=_HALF, offset=_HALF),
        unpack=_unpack_q4_or_q5,
    ),
    "Q5_0": BlockType(
        weights=32,
        layout=_layout(scale="f2", high="u4", nibbles="V16"),
        form=QuantizedForm(bits=8, zero=16, group_size=32, scale=_HALF),
        unpack=_unpack_q4_or_q5,
    ),
    "Q5_1": BlockType(
        weights=32,
        layout=_layout(scale="f2", minimum="f2", high="u4", nibbles="V16"),
        form=QuantizedForm(bits=8, zero=0, group_size=32, scale=_HALF, offset=_HALF),
        unpack=_unpack_q4_or_q5,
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
        form=QuantizedForm(bits=8, zero=0, group_size=32, scale=_HALF_FOR_8, offset=_HALF_FOR_8),
        unpack=_unpack_q4_k_or_q5_k,
    ),
    "Q6_K": BlockType(
        weights=256,
        layout=_layout(nibbles="V128", high="V64", multipliers="V16", scale="f2"),
        form=QuantizedForm(bits=8, zero=32, group_size=16, scale=_HALF_FOR_16),
        unpack=_unpack_q6_k,
    ),
}
