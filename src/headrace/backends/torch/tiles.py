"""Plans a step's attention as tiles.

A tile is a few neighbouring rows against a span of positions; it gives one part of each row's softmax, and the parts
are merged afterwards. Streams whose first pages are the same share tiles over those pages, and long spans are cut up
until there are enough tiles to fill the device.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from headrace.backends.interface import Chunk

PAGE_SIZE = 32
TILE_QUERIES = 64  # a tile's rows times the query heads that read one key head
LEAST_QUERIES = 16
QUERY_BYTES = 32 << 10  # of a tile, so one of large heads has fewer queries
MIN_SPAN = 8 * PAGE_SIZE  # a shorter span is not worth a tile of its own
MAX_CUTS = 32
PROGRAMS_PER_MULTIPROCESSOR = 2
NO_TABLE = -1


class Tiling(NamedTuple):
    """How attention of one shape is cut for one device."""

    rows: int  # the most in a tile
    enough: int  # tiles that fill the device; each is a program for every key head

    @classmethod
    def of(cls, heads: int, kv_heads: int, head_bytes: int, multiprocessors: int) -> "Tiling":
        rows = tile_rows(heads, kv_heads, head_bytes)
        return cls(rows, ceil_div(PROGRAMS_PER_MULTIPROCESSOR * multiprocessors, kv_heads))

    def max_cuts(self, rows: int) -> int:
        """Of one span, in a step of `rows`."""
        fewest_tiles = ceil_div(max(rows, 1), self.rows)
        return min(ceil_div(self.enough, fewest_tiles), MAX_CUTS)

    def max_parts(self, rows: int) -> int:
        return 2 * self.max_cuts(rows)  # of a shared span, and of the row's own

    def max_tiles(self, rows: int) -> int:
        spans = rows + rows // 2  # each row's own, and one for each family, which has at least two rows
        return min(spans * self.max_cuts(rows), spans + self.enough)


class Sight(NamedTuple):
    """What an attention layer's rows see. Layers with the same sight share one plan."""

    tiling: Tiling
    window: int | None = None
    of_window: bool = False  # its pages are in the window layers' pool
    causal: bool = True  # if not, keys last only for the layer, and row r has slot r of the pages


class Tile(NamedTuple):
    first_row: int = 0
    rows: int = 0
    start: int = 0
    stop: int = 0
    part: int = 0


class _Run(NamedTuple):
    """A chunk's rows, as one sight has them."""

    first_row: int
    rows: int
    start: int
    pages: list[int]
    is_stream: bool


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE_SIZE)


def tile_rows(heads: int, kv_heads: int, head_bytes: int) -> int:
    queries = TILE_QUERIES
    while queries > LEAST_QUERIES and queries * head_bytes > QUERY_BYTES:
        queries //= 2
    return max(queries * kv_heads // heads, 1)


def is_stream(chunk: Chunk) -> bool:
    return len(chunk.tokens) - chunk.drafted == 1


def plan_tiles(chunks: Sequence[Chunk], sight: Sight, padded_rows: int | None, pages: list[int]) -> list[list[int]]:
    """The positions, tables, parts and tiles of `batch.Tiles`. Appends the chunks' page tables to `pages`."""
    runs = list(_runs(chunks, sight))
    positions: list[int] = []
    tables: list[int] = []
    for run in runs:
        positions += range(run.start, run.start + run.rows)
        tables += [len(pages)] * run.rows
        pages += run.pages

    rows = padded_rows or len(positions)
    spans = _causal_spans(runs, sight) if sight.causal else _whole_spans(runs, sight.tiling)
    tiles, parts = _cut(list(spans), rows, sight.tiling)
    if padded_rows:
        positions += [0] * (rows - len(positions))
        tables += [NO_TABLE] * (rows - len(tables))
        tiles += [Tile()] * (sight.tiling.max_tiles(rows) - len(tiles))
    return [positions, tables, parts, [field for tile in tiles for field in tile]]


def _runs(chunks: Sequence[Chunk], sight: Sight) -> Iterator[_Run]:
    row = 0
    for chunk in chunks:
        count = len(chunk.tokens)
        if sight.causal:
            table = list(chunk.window_pages) if sight.of_window else chunk.pages
            yield _Run(row, count, chunk.start, table[: pages_for(chunk.start + count)], is_stream(chunk))
        else:
            yield _Run(row, count, row % PAGE_SIZE, list(range(row // PAGE_SIZE, pages_for(row + count))), False)
        row += count


def _causal_spans(runs: Sequence[_Run], sight: Sight) -> Iterator[Tile]:
    def first_seen(position: int) -> int:
        return max(position - sight.window + 1, 0) if sight.window else 0

    most = sight.tiling.rows
    for family, shared in _families(runs, most):
        if shared:
            start = first_seen(min(run.start for run in family))
            yield Tile(family[0].first_row, sum(run.rows for run in family), start, shared)
        for run in family:
            for first in range(0, run.rows, most):
                last = min(first + most, run.rows)
                start = max(shared, first_seen(run.start + first))
                yield Tile(run.first_row + first, last - first, start, run.start + last)


def _whole_spans(runs: Sequence[_Run], tiling: Tiling) -> Iterator[Tile]:
    for run in runs:
        for first in range(0, run.rows, tiling.rows):
            yield Tile(run.first_row + first, min(tiling.rows, run.rows - first), run.start, run.start + run.rows)


def _cut(spans: Sequence[Tile], rows: int, tiling: Tiling) -> tuple[list[Tile], list[int]]:
    """Tiles of about equal length, and the number of them that each row is in."""
    spans = [span for span in spans if span.start < span.stop]  # a window may have left the shared pages behind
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


def _families(runs: Sequence[_Run], most_rows: int) -> Iterator[tuple[list[_Run], int]]:
    """Neighbours that share a tile, and how many leading positions they share. Prompts fill their tiles alone."""
    family: list[_Run] = []
    shared_pages = 0
    for run in runs:
        if family:
            common = _common_pages(family[-1], run)
            if len(family) > 1:
                common = min(common, shared_pages)
            fits = run.first_row + run.rows - family[0].first_row <= most_rows
            saves_more_reads = common * len(family) > shared_pages * (len(family) - 1)
            if fits and saves_more_reads:
                family.append(run)
                shared_pages = common
                continue
            yield family, shared_pages * PAGE_SIZE
        family = [run]
        shared_pages = 0
    if family:
        yield family, shared_pages * PAGE_SIZE


def _common_pages(one: _Run, other: _Run) -> int:
    if not (one.is_stream and other.is_stream):
        return 0
    full = min(one.start, other.start) // PAGE_SIZE
    return next((page for page in range(full) if one.pages[page] != other.pages[page]), full)
