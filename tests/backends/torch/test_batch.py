"""The plan of a step's attention."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from headrace.backends.interface import Chunk, Draw
from headrace.backends.torch.batch import PAGE_SIZE, Tile, Tiling, plan_step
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
        chunks.append(Chunk([100 * index + offset for offset in range(count)], start, pages, draws))
    return chunks


TILINGS = st.builds(Tiling, rows=st.integers(1, 16), enough=st.integers(1, 300))


def unpack(plan):
    batch = plan.batch(torch.from_numpy(plan.indices))
    return batch._make(field.tolist() if torch.is_tensor(field) else field for field in batch)


def assert_every_row_sees_its_own_past_once(plan, chunks, tiling):
    batch = unpack(plan)
    tiles = [Tile(*tile) for tile in batch.tiles]
    assert max(tile.rows for tile in tiles) <= tiling.rows
    for chunk in chunks:
        for position, token in enumerate(chunk.tokens, chunk.start):
            row = batch.tokens.index(token)
            own = [tile for tile in tiles if 0 <= row - tile.first_row < tile.rows]
            assert [tile.part for tile in own] == list(range(batch.parts[row]))
            assert batch.positions[row] == position and len(own) <= plan.max_parts
            assert [tile.start for tile in own] == [0] + [tile.stop for tile in own[:-1]]
            assert position < own[-1].stop <= chunk.start + len(chunk.tokens)
            for tile in own:
                span = slice(tile.start // PAGE_SIZE, -(-tile.stop // PAGE_SIZE))
                assert batch.pages[batch.tables[tile.first_row] :][span] == chunk.pages[span]
    assert [batch.tokens[row] for row in plan.draw_rows] == [chunk.tokens[-1] for chunk in chunks if chunk.draws]


@given(steps(40), TILINGS)
def test_tiles_cover_a_mixed_batch(chunks, tiling):
    assert_every_row_sees_its_own_past_once(plan_step(chunks, tiling), chunks, tiling)


@given(steps(1) | steps(40), TILINGS, st.integers(0, 100))
def test_a_padded_plan_has_the_shape_that_its_graph_was_captured_with(chunks, tiling, padding):
    rows = sum(len(chunk.tokens) for chunk in chunks) + padding
    plan, blank = plan_step(chunks, tiling, rows), plan_step([], tiling, rows)
    assert (plan.rows, plan.tiles, plan.max_parts) == (blank.rows, blank.tiles, blank.max_parts)
    assert_every_row_sees_its_own_past_once(plan, chunks, tiling)


def test_a_prefix_is_read_once_for_each_tile_of_the_streams_that_share_it():
    header, prompts = [0], [range(100, 122), range(200, 222)]  # two system prompts that begin alike
    streams = [Chunk([0], 750, [*header, *prompts[index % 2], 300 + index], []) for index in range(24)]
    tiles = [Tile(*tile) for tile in unpack(plan_step(streams, Tiling(8, 128))).tiles]
    assert sum(tile.stop - tile.start for tile in tiles) == 2 * 2 * 736 + 24 * (751 - 736)
