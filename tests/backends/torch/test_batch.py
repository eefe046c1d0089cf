"""The plan of a step's attention."""

from itertools import pairwise

import torch
from hypothesis import given
from hypothesis import strategies as st

from headrace.backends.interface import Chunk, Draw
from headrace.backends.torch.batch import Layout, plan_step
from headrace.backends.torch.tiles import PAGE_SIZE, Sight, Tile, Tiling
from headrace.sampling import SamplingParams


@st.composite
def steps(draw, longest):
    """Chunks of sequences that each fork from an earlier one. Every token is different."""
    chunks = []
    for index in range(draw(st.integers(1, 12))):
        start, count = draw(st.integers(0, 1500)), draw(st.one_of(st.just(1), st.integers(1, longest)))
        parent = draw(st.sampled_from(chunks)) if chunks else Chunk([], 0, [], [])
        shared = parent.pages[: draw(st.integers(0, min(start, parent.start) // PAGE_SIZE))]
        pages = shared + [100 * index + page for page in range(len(shared), (start + count) // PAGE_SIZE + 1)]
        draws = [Draw(SamplingParams(), 0, [], start + count, 0)] * draw(st.booleans())
        drafted = draw(st.sampled_from([0, min(count - 1, 7)]))
        chunks.append(Chunk([100 * index + offset for offset in range(count)], start, pages, draws, drafted))
    return chunks


TILINGS = st.builds(Tiling, rows=st.integers(1, 16), enough=st.integers(1, 300))
SIGHTS = st.builds(
    Sight, TILINGS, window=st.none() | st.integers(1, 700), of_window=st.booleans(), causal=st.just(True)
)


def planned(chunks, sight, padded_rows=None):
    """Beside another sight, whose indices lie between this one's and the page tables."""
    for chunk in chunks:
        gone = first_seen(chunk.start, sight) // PAGE_SIZE
        chunk.window_pages = [-1] * gone + [page + 5000 for page in chunk.pages[gone:]]
    return plan_step(chunks, Layout((sight, Sight(Tiling(17, 1)))), padded_rows)


def first_seen(position, sight):
    return max(position - sight.window + 1, 0) if sight.window else 0


def unpack(plan):
    batch = plan.batch(torch.from_numpy(plan.indices))
    tiles = batch.tiles[plan.layout.sights[0]]
    return batch.tokens.tolist(), tiles._make(field.tolist() if torch.is_tensor(field) else field for field in tiles)


def assert_every_row_sees_its_own_past_once(plan, chunks, sight):
    tokens, batch = unpack(plan)
    tiles = [Tile(*tile) for tile in batch.tiles]
    assert max(tile.rows for tile in tiles) <= sight.tiling.rows
    for chunk in chunks:
        pages = chunk.window_pages if sight.of_window else chunk.pages
        for position, token in enumerate(chunk.tokens, chunk.start):
            row = tokens.index(token)
            own = [tile for tile in tiles if 0 <= row - tile.first_row < tile.rows]
            assert [tile.part for tile in own] == list(range(batch.parts[row]))
            assert batch.positions[row] == position and len(own) <= batch.max_parts
            assert own[0].start <= first_seen(position, sight)
            assert all(tile.start <= max(before.stop, first_seen(position, sight)) for before, tile in pairwise(own))
            assert all(tile.start >= before.stop for before, tile in pairwise(own))
            assert position < own[-1].stop <= chunk.start + len(chunk.tokens)
            for tile in own:
                span = slice(tile.start // PAGE_SIZE, -(-tile.stop // PAGE_SIZE))
                assert batch.pages[batch.tables[tile.first_row] :][span] == pages[span]
                assert -1 not in pages[span]
    assert [tokens[row] for row in plan.kept_rows] == [chunk.tokens[-1] for chunk in chunks if chunk.draws]


@given(steps(40), SIGHTS)
def test_tiles_cover_a_mixed_batch(chunks, sight):
    assert_every_row_sees_its_own_past_once(planned(chunks, sight), chunks, sight)


@given(steps(1) | steps(8) | steps(40), SIGHTS, st.integers(0, 100))
def test_a_padded_plan_has_the_shape_that_its_graph_was_captured_with(chunks, sight, padding):
    rows = sum(len(chunk.tokens) for chunk in chunks) + padding
    plan = planned(chunks, sight, rows)
    assert plan.sizes == planned([], sight, rows).sizes
    assert_every_row_sees_its_own_past_once(plan, chunks, sight)


def positions_read(streams):
    _, batch = unpack(planned(streams, Sight(Tiling(8, 128))))
    return sum(tile.stop - tile.start for tile in map(Tile._make, batch.tiles))


def test_a_prefix_is_read_once_for_each_tile_of_the_streams_that_share_it():
    header, prompts = [0], [range(100, 122), range(200, 222)]  # two system prompts that begin alike
    streams = [Chunk([0], 750, [*header, *prompts[index % 2], 300 + index], []) for index in range(24)]
    assert positions_read(streams) == 2 * 2 * 736 + 24 * (751 - 736)


def test_drafted_streams_share_tiles_too():
    streams = [Chunk([0] * 4, 750, [*range(23), 300 + index], [], drafted=3) for index in range(6)]
    assert positions_read(streams) == 3 * 736 + 6 * (754 - 736)
