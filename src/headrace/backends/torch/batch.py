"""Turns a step's chunks into the indices that the kernels read, in one array so that one copy uploads them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from headrace.backends.interface import Chunk
from headrace.backends.torch.tiles import Sight, Tile, is_stream, plan_tiles

NO_SLOT = -1


class Layout(NamedTuple):
    """Which indices a model reads."""

    sights: tuple[Sight, ...]
    has_segments: bool = False
    has_states: bool = False
    has_adapters: bool = False  # in this step


class Move(NamedTuple):
    """A chunk, as the recurrent layers see it."""

    first_row: int = 0
    rows: int = 0
    drafted: int = 0
    source: int = NO_SLOT
    target: int = NO_SLOT
    accepted: int = 0  # how many of the drafted inputs in the source come before this chunk


class Tiles(NamedTuple):
    """What the attention layers of one `Sight` read."""

    positions: Tensor  # [rows]: of the row's key, counted along its page table
    tables: Tensor  # [rows]: where in `pages` the row's page table begins; NO_TABLE for padding
    parts: Tensor  # [rows]: how many tiles the row is in
    tiles: Tensor  # [tiles, the fields of Tile]
    pages: Tensor
    max_parts: int  # a bound on `parts` that the host knows


class Batch(NamedTuple):
    """int32 on the device. A row is a token, or padding."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    segments: Tensor  # [rows], if the layout has them
    moves: Tensor  # [chunks or padding, the fields of Move], if the layout has states
    tiles: dict[Sight, Tiles]
    adapters: Tensor  # [rows], if the layout has them: a place, or NO_SLOT


@dataclass(frozen=True)
class Plan:
    layout: Layout
    indices: NDArray[np.int32]  # the tensors of a Batch, end to end
    sizes: list[int]  # of all but the page tables, which come last
    rows: int
    kept_rows: list[int]  # the row that each draw reads, and then those whose hidden states are wanted

    def batch(self, indices: Tensor) -> Batch:
        """Views of a tensor that begins with `self.indices`."""
        *fields, pages = indices.split_with_sizes([*self.sizes, len(indices) - sum(self.sizes)])
        tokens, positions, segments, moves, adapters, *fields = fields
        tiles = {}
        for sight in self.layout.sights:
            key_positions, tables, parts, flat, *fields = fields
            max_parts = sight.tiling.max_parts(self.rows)
            tiles[sight] = Tiles(key_positions, tables, parts, flat.view(-1, len(Tile._fields)), pages, max_parts)
        return Batch(tokens, positions, segments, moves.view(-1, len(Move._fields)), tiles, adapters)


def plan_step(
    chunks: Sequence[Chunk],
    layout: Layout,
    padded_rows: int | None = None,
    accepted: Callable[[Chunk], int] = lambda chunk: 0,
) -> Plan:
    """With `padded_rows`, the plan's shape depends on that alone, as a captured graph needs.

    `accepted` gives that field of a chunk's `Move`.
    """
    streams = sorted(filter(is_stream, chunks), key=lambda chunk: chunk.pages)  # so those that share are neighbours
    ordered = [*(chunk for chunk in chunks if not is_stream(chunk)), *streams]
    tokens: list[int] = []
    positions: list[int] = []
    segments: list[int] = []
    moves: list[int] = []
    adapters: list[int] = []
    first_rows = {}
    for chunk in ordered:
        first_rows[id(chunk)] = len(tokens)
        if layout.has_states:
            moves += _move(chunk, len(tokens), accepted(chunk))
        if layout.has_segments:
            segments += _segments(chunk)
        if layout.has_adapters:
            adapters += [NO_SLOT if chunk.adapter is None else chunk.adapter] * len(chunk.tokens)
        tokens += chunk.tokens
        positions += range(chunk.start, chunk.start + len(chunk.tokens))

    if padded_rows:
        padding = [0] * (padded_rows - len(tokens))
        tokens += padding
        positions += padding
        if layout.has_segments:
            segments += padding
        if layout.has_states:
            moves += Move() * (padded_rows - len(chunks))
        if layout.has_adapters:
            adapters += [NO_SLOT] * len(padding)
    fields = [tokens, positions, segments, moves, adapters]
    pages: list[int] = []
    for sight in layout.sights:
        fields += plan_tiles(ordered, sight, padded_rows, pages)
    indices = np.array(list(chain(*fields, pages)), np.int32)
    return Plan(layout, indices, [len(field) for field in fields], len(tokens), _kept_rows(chunks, first_rows))


def _move(chunk: Chunk, first_row: int, accepted: int) -> Move:
    assert chunk.states
    source, target = chunk.states
    return Move(first_row, len(chunk.tokens), chunk.drafted, NO_SLOT if source is None else source, target, accepted)


def _segments(chunk: Chunk) -> list[int]:
    end = chunk.start + len(chunk.tokens)
    second = end if chunk.second_segment is None else chunk.second_segment
    return [0 if position < second else 1 for position in range(chunk.start, end)]


def _kept_rows(chunks: Sequence[Chunk], first_rows: dict[int, int]) -> list[int]:
    rows = [first_rows[id(chunk)] + draw.position - 1 - chunk.start for chunk in chunks for draw in chunk.draws]
    for chunk in chunks:
        if chunk.hidden_rows:
            end = first_rows[id(chunk)] + len(chunk.tokens)
            rows += range(end - chunk.hidden_rows, end)
    return rows
