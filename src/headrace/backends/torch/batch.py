"""Turns a step's chunks into the indices that the kernels read, in one array so that one copy uploads them.

Attention is planned as tiles. A tile is a few neighbouring rows against a span of positions; it gives one part of each
row's softmax, and the parts are merged afterwards. Streams whose first pages are the same share tiles over those
pages, and a long span is cut up so that a small batch still fills the device.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from headrace.backends.interface import Chunk

PAGE_SIZE = 32
TILE_QUERIES = 64  # a tile's rows times the query heads that read one key head
MIN_SPAN = 8 * PAGE_SIZE  # a shorter span is not worth a tile of its own
MAX_CUTS = 16
ENOUGH_ROWS = 256  # to fill the device without cutting any span


class Tile(NamedTuple):
    first_row: int = 0
    rows: int = 0
    start: int = 0  # a multiple of PAGE_SIZE
    stop: int = 0
    part: int = 0


class Batch(NamedTuple):
    """int32 on the device. A row is a token, or padding."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    tables: Tensor  # [rows]: where in `pages` the row's page table begins; -1 for padding
    parts: Tensor  # [rows]: how many tiles the row is in
    tiles: Tensor  # [tiles, the fields of Tile]
    pages: Tensor


@dataclass(frozen=True)
class Plan:
    indices: NDArray[np.int32]  # the fields of a Batch, end to end
    rows: int
    tiles: int
    draw_rows: list[int]  # the row that each draw reads

    def batch(self, indices: Tensor) -> Batch:
        """Views of a tensor that begins with `self.indices`."""
        sizes = [self.rows] * 4 + [self.tiles * len(Tile._fields)]
        tokens, positions, tables, parts, tiles, pages = indices.split_with_sizes([*sizes, len(indices) - sum(sizes)])
        return Batch(tokens, positions, tables, parts, tiles.view(self.tiles, len(Tile._fields)), pages)


def tile_rows(heads: int, kv_heads: int) -> int:
    return max(TILE_QUERIES * kv_heads // heads, 1)


def max_parts(rows: int) -> int:
    return 2 * _max_cuts(rows)  # of a shared span and of the row's own


def plan_step(chunks: Sequence[Chunk], rows_per_tile: int, padded_rows: int | None = None) -> Plan:
    """With `padded_rows`, the plan's `rows` and `tiles` depend on that alone, as a captured graph needs."""
    rows = padded_rows or sum(len(chunk.tokens) for chunk in chunks)
    cuts = _max_cuts(rows)
    tokens: list[int] = []
    positions: list[int] = []
    tables: list[int] = []
    parts: list[int] = []
    pages: list[int] = []
    tiles: list[Tile] = []
    row_of_position_zero = {}
    for family, shared in _families(chunks, rows_per_tile):
        common = _cut(0, shared, cuts)
        tiles += [Tile(len(tokens), len(family), *span, part) for part, span in enumerate(common)]
        for chunk in family:
            count = len(chunk.tokens)
            for first in range(0, count, rows_per_tile):
                last = min(first + rows_per_tile, count)
                own = _cut(shared, chunk.start + last, cuts)
                tiles += [Tile(len(parts), last - first, *span, part) for part, span in enumerate(own, len(common))]
                parts += [len(common) + len(own)] * (last - first)
            row_of_position_zero[id(chunk)] = len(tokens) - chunk.start
            tokens += chunk.tokens
            positions += range(chunk.start, chunk.start + count)
            tables += [len(pages)] * count
            pages += chunk.pages[: -(-(chunk.start + count) // PAGE_SIZE)]

    if padded_rows:
        tiles += [Tile()] * ((rows + rows // 2) * cuts - len(tiles))  # a family has at least two rows
        for column, filler in ((tokens, 0), (positions, 0), (tables, -1), (parts, 0)):
            column += [filler] * (rows - len(column))
    indices = tokens + positions + tables + parts + [field for tile in tiles for field in tile] + pages
    draw_rows = [row_of_position_zero[id(chunk)] + draw.position - 1 for chunk in chunks for draw in chunk.draws]
    return Plan(np.array(indices, np.int32), rows, len(tiles), draw_rows)


def _families(chunks: Sequence[Chunk], limit: int) -> Iterator[tuple[list[Chunk], int]]:
    """Chunks that share a tile, and how many leading positions they share. Prompts fill their tiles alone."""
    yield from (([chunk], 0) for chunk in chunks if len(chunk.tokens) > 1)
    family: list[Chunk] = []
    shared = 0  # pages
    for stream in sorted((chunk for chunk in chunks if len(chunk.tokens) == 1), key=lambda chunk: chunk.pages):
        if family:
            common = _common_pages(family[-1], stream)
            common = min(common, shared) if len(family) > 1 else common
            if len(family) < limit and common * len(family) > shared * (len(family) - 1):  # it saves more reads
                family, shared = [*family, stream], common
                continue
            yield family, shared * PAGE_SIZE
        family, shared = [stream], 0
    if family:
        yield family, shared * PAGE_SIZE


def _common_pages(one: Chunk, other: Chunk) -> int:
    full = min(one.start, other.start) // PAGE_SIZE
    return next((page for page in range(full) if one.pages[page] != other.pages[page]), full)


def _max_cuts(rows: int) -> int:
    return max(1, min(ENOUGH_ROWS // rows, MAX_CUTS))


def _cut(start: int, stop: int, pieces: int) -> list[tuple[int, int]]:
    length = max(-(-(stop - start) // (pieces * PAGE_SIZE)) * PAGE_SIZE, MIN_SPAN)
    return [(begin, min(begin + length, stop)) for begin in range(start, stop, length)]
