"""What a step of Qwen2-72B launches, computes and sends, counted without a GPU."""

import gc
import pickle
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import distributed

from benchmarks.gpu.setting import GPTQ_INT4, QWEN2_72B
from headrace.backends.interface import Chunk, Draw, PageCopy, StateMove
from headrace.backends.memory import Pools
from headrace.backends.torch import graphs
from headrace.backends.torch.batch import plan_step
from headrace.backends.torch.kernels import product
from headrace.backends.torch.runner import GRAPH_ROWS, Runner
from headrace.backends.torch.sharding import Rank
from headrace.backends.torch.step_messages import StepReader, StepWriter
from headrace.backends.torch.tiles import Tile, pages_for
from headrace.backends.torch.transformer import Transformer
from headrace.sampling import SamplingParams
from tests.support.backends.dummy_models import dummy_model

PRODUCTS = 4  # in a layer


@pytest.fixture
def summed_rows(monkeypatch):
    rows = []
    monkeypatch.setattr(distributed, "all_reduce", lambda x: rows.append(len(x)))
    return rows


@pytest.fixture
def layer(launches, summed_rows):
    model = dummy_model(QWEN2_72B | GPTQ_INT4 | {"num_hidden_layers": 1})
    return Transformer(model, Rank(0, 4), torch.float16, torch.device("meta"))


@pytest.fixture
def runner(layer):
    return Runner(layer, Pools(1000), step_tokens=2048, sequence_pages=313)


def prompt(rows, start=0):
    return Chunk([0] * rows, start, list(range(pages_for(start + rows))), [])


def named(launches, name):
    return [launch for launch in launches if launch.name == name]


def test_a_usual_step_of_148_rows_sends_and_multiplies_160(runner, launches, summed_rows):
    runner.run([], [prompt(148)])
    assert set(summed_rows) == {160}
    assert [each.first_rows + each.second_rows for each in named(launches, "_packed_product")] == [160] * PRODUCTS


def test_a_llama_layer_launches_only_its_fused_kernels(runner, launches):
    runner.run([], [prompt(1)])
    others = [launch.name for launch in launches if launch.name not in ("_packed_product", "_sum_splits")]
    attention = ["_add_norm", "_rotate_and_store", "_attend_tile", "_merge_parts"]
    assert others == [*attention, "_add_norm", "_activate", "_add_norm"]
    assert len(named(launches, "_packed_product")) == PRODUCTS


def test_the_product_does_not_pad_a_graph_s_rows_again():
    for rows in GRAPH_ROWS:
        if 32 <= rows <= product.MAX_TILE_ROWS[2]:
            assert sum(product.tile_parts(rows)) == rows


@pytest.mark.parametrize("rows", [256, 2048])
def test_a_large_step_unpacks_each_matrix_once(runner, launches, rows):
    runner.run([], [prompt(rows)])
    assert len(named(launches, "_unpack_slab")) == PRODUCTS
    assert not named(launches, "_packed_product")


def test_all_page_copies_are_one_launch(runner, launches):
    runner.run([PageCopy(0, page) for page in range(1, 40)], [prompt(1)])
    assert len(named(launches, "_copy_pages")) == 1


@pytest.mark.parametrize(("rows", "padded_rows"), [(8, 8), (148, 160), (500, 512), (600, None)])
def test_attention_over_a_long_prompt_has_work_for_every_multiprocessor(layer, rows, padded_rows):
    plan = plan_step([prompt(rows, start=9000)], layer.layout, padded_rows)
    (planned,) = plan.batch(torch.from_numpy(plan.indices)).tiles.values()
    tiles = [Tile(*tile) for tile in planned.tiles.tolist()]
    programs = 2 * sum(tile.rows > 0 for tile in tiles)  # two key heads
    assert programs >= (128 if rows > 8 else 48)


def test_a_stream_s_history_is_sent_once_and_only_to_the_rank_that_samples():
    params = SamplingParams(repetition_penalty=1.05)
    histories = [list(range(1000 * stream, 1000 * stream + 780)) for stream in range(50)]
    writer = StepWriter()
    reader = StepReader()
    sent = []
    for streams in (histories, histories, histories[1:], histories):
        for history in streams:
            history.append(7)
        chunks = [Chunk([7], len(each) - 1, [0], [Draw(params, 0, each, len(each), 780)]) for each in streams]
        first, others = writer.write([], chunks)
        assert [chunk.draws for chunk in reader.read(first)[1]] == [chunk.draws for chunk in chunks]
        assert len(others) < 100 * len(streams)
        sent.append(sum(len(growth.tokens) for growth in pickle.loads(first).growths.values()))
    assert sent == [50 * 781, 50, 49, 49 + 783]  # the one that missed a step is sent whole again


def test_every_field_of_a_chunk_reaches_every_rank():
    chunk = Chunk([1, 2], 40, [3, 4], [], 1, [-1, 5], StateMove(None, 6), hidden_rows=2, second_segment=41)
    copies = [PageCopy(7, 8, of_window=True)]
    for message in StepWriter().write(copies, [chunk]):
        assert StepReader().read(message) == (copies, [chunk])


def test_no_garbage_is_collected_while_a_graph_is_captured(monkeypatch):
    events = []

    class Cycle:
        def __del__(self):
            events.append("old graph freed")

    @contextmanager
    def capturing(*arguments, **options):
        events.append(f"capture, collecting: {gc.isenabled()}")
        yield

    stream = SimpleNamespace(wait_stream=lambda other: None)
    for name, value in (("Stream", stream), ("current_stream", stream), ("graph_pool_handle", 0)):
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=None))
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "graph", capturing)
    garbage = Cycle()
    garbage.itself = garbage
    del garbage

    graphs.capture([lambda: None] * 2)
    assert events == ["old graph freed"] + ["capture, collecting: False"] * 2
    assert gc.isenabled()
