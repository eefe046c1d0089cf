"""Turns a step's chunks into the indices that the kernels read, in one array so that one copy uploads them.

Attention is planned as tiles. A tile is a few neighbouring rows against a span of positions; it gives one part of each
row's softmax, and the parts are merged afterwards. Streams whose first pages are the same share tiles over those
pages, and long spans are cut up until there are enough tiles to fill the device.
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
MAX_CUTS = 32
PROGRAMS_PER_MULTIPROCESSOR = 2
NO_TABLE = -1


class Tiling(NamedTuple):
    """How one model's attention is cut for one device."""

    rows: int  # the most in a tile
    enough: int  # tiles that fill the device; each is a program for every key head

    @classmethod
    def of(cls, heads: int, kv_heads: int, multiprocessors: int) -> "Tiling":
        return cls(tile_rows(heads, kv_heads), ceil_div(PROGRAMS_PER_MULTIPROCESSOR * multiprocessors, kv_heads))

    def max_cuts(self, rows: int) -> int:
        """Of one span, in a step of `rows`."""
        fewest_tiles = ceil_div(max(rows, 1), self.rows)
        return min(ceil_div(self.enough, fewest_tiles), MAX_CUTS)

    def max_tiles(self, rows: int) -> int:
        spans = rows + rows // 2  # each row's own, and one for each family, which has at least two rows
        return min(spans * self.max_cuts(rows), spans + self.enough)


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
    tables: Tensor  # [rows]: where in `pages` the row's page table begins; NO_TABLE for padding
    parts: Tensor  # [rows]: how many tiles the row is in
    tiles: Tensor  # [tiles, the fields of Tile]
    pages: Tensor
    max_parts: int  # a bound on `parts` that the host knows


@dataclass(frozen=True)
class Plan:
    indices: NDArray[np.int32]  # the tensors of a Batch, end to end
    rows: int
    tiles: int
    max_parts: int
    draw_rows: list[int]  # the row that each draw reads

    def batch(self, indices: Tensor) -> Batch:
        """Views of a tensor that begins with `self.indices`."""
        sizes = [self.rows] * 4 + [self.tiles * len(Tile._fields)]
        tokens, positions, tables, parts, tiles, pages = indices.split_with_sizes([*sizes, len(indices) - sum(sizes)])
        return Batch(tokens, positions, tables, parts, tiles.view(self.tiles, len(Tile._fields)), pages, self.max_parts)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE_SIZE)


def tile_rows(heads: int, kv_heads: int) -> int:
    return max(TILE_QUERIES * kv_heads // heads, 1)


def plan_step(chunks: Sequence[Chunk], tiling: Tiling, padded_rows: int | None = None) -> Plan:
    """With `padded_rows`, the plan's shape depends on that alone, as a captured graph needs."""
    tokens: list[int] = []
    positions: list[int] = []
    tables: list[int] = []
    pages: list[int] = []
    spans: list[Tile] = []
    row_of_position_zero = {}
    for family, shared in _families(chunks, tiling.rows):
        if shared:
            spans.append(Tile(len(tokens), len(family), 0, shared))
        for chunk in family:
            count = len(chunk.tokens)
            for first in range(0, count, tiling.rows):
                last = min(first + tiling.rows, count)
                spans.append(Tile(len(tokens) + first, last - first, shared, chunk.start + last))
            row_of_position_zero[id(chunk)] = len(tokens) - chunk.start
            tokens += chunk.tokens
            positions += range(chunk.start, chunk.start + count)
            tables += [len(pages)] * count
            pages += chunk.pages[: pages_for(chunk.start + count)]

    rows = padded_rows or len(tokens)
    tiles, parts = _cut(spans, rows, tiling)
    if padded_rows:
        padding = rows - len(tokens)
        tokens += [0] * padding
        positions += [0] * padding
        tables += [NO_TABLE] * padding
        tiles += [Tile()] * (tiling.max_tiles(rows) - len(tiles))
    indices = tokens + positions + tables + parts + [field for tile in tiles for field in tile] + pages
    draw_rows = [row_of_position_zero[id(chunk)] + draw.position - 1 for chunk in chunks for draw in chunk.draws]
    max_parts = 2 * tiling.max_cuts(rows)  # of a shared span, and of the row's own
    return Plan(np.array(indices, np.int32), rows, len(tiles), max_parts, draw_rows)


def _cut(spans: Sequence[Tile], rows: int, tiling: Tiling) -> tuple[list[Tile], list[int]]:
    """Tiles of about equal length, and the number of them that each row is in."""
    even_length = ceil_div(sum(span.stop - span.start for span in spans), tiling.enough)
    max_cuts = tiling.max_cuts(rows)
    tiles = []
    parts = [0] * rows
    for first_row, count, start, stop, _ in spans:
        length = max(even_length, MIN_SPAN, ceil_div(stop - start, max_cuts))
        length = pages_for(length) * PAGE_SIZE
        part = parts[first_row]
        for begin in range(start, stop, length):
            tiles.append(Tile(first_row, count, begin, min(begin + length, stop), part))
            part += 1
        parts[first_row : first_row + count] = [part] * count
    return tiles, parts


def _families(chunks: Sequence[Chunk], limit: int) -> Iterator[tuple[list[Chunk], int]]:
    """Chunks that share a tile, and how many leading positions they share. Prompts fill their tiles alone."""
    yield from (([chunk], 0) for chunk in chunks if len(chunk.tokens) > 1)
    family: list[Chunk] = []
    shared_pages = 0
    for stream in sorted((chunk for chunk in chunks if len(chunk.tokens) == 1), key=lambda chunk: chunk.pages):
        if family:
            common = _common_pages(family[-1], stream)
            if len(family) > 1:
                common = min(common, shared_pages)
            saves_more_reads = common * len(family) > shared_pages * (len(family) - 1)
            if len(family) < limit and saves_more_reads:
                family.append(stream)
                shared_pages = common
                continue
            yield family, shared_pages * PAGE_SIZE
        family = [stream]
        shared_pages = 0
    if family:
        yield family, shared_pages * PAGE_SIZE


def _common_pages(one: Chunk, other: Chunk) -> int:
    full = min(one.start, other.start) // PAGE_SIZE
    return next((page for page in range(full) if one.pages[page] != other.pages[page]), full)
