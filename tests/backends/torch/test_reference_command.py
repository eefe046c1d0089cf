"""The command at the top of docs/gpus.md, on one rank, with every tensor counted on the meta device."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import distributed

from benchmarks.gpu.setting import GPTQ_INT4, QWEN2_72B
from headrace.backends.interface import Chunk, Draw
from headrace.backends.memory import GPU_MARGIN_BYTES, Demand
from headrace.backends.torch import backend
from headrace.backends.torch.memory_plan import GpuMemory
from headrace.backends.torch.runner import GRAPH_ROWS
from headrace.backends.torch.sharding import Rank
from headrace.backends.torch.tiles import PAGE_SIZE, pages_for
from headrace.config import EngineConfig
from headrace.sampling import SamplingParams
from tests.support.backends.allocations import MetaAllocations
from tests.support.backends.dummy_models import dummy_model

GIB = 1 << 30
CARD = int(23.5 * GIB)
MANUAL = (Path(__file__).parents[3] / "docs/gpus.md").read_text()


def flag(name):
    return re.search(rf"--{name} (\S+)", MANUAL)[1]


CONFIG = EngineConfig(
    model="Qwen2-72B",
    load_format="dummy",
    max_model_len=int(flag("max-model-len")),
    gpu_memory_utilization=float(flag("gpu-memory-utilization")),
)


@pytest.fixture
def counted(monkeypatch, launches):
    """Graphs keep their working memory to themselves, so the peak of the largest is added to any other step's."""
    memory = MetaAllocations()
    card = SimpleNamespace(memory=memory, graph_bytes=0)
    new_runner = backend.Runner

    def runner_with_graphs(*arguments):
        runner = new_runner(*arguments)
        if not card.graph_bytes:
            memory.peak = memory.live
            runner.run([], [Chunk([0] * GRAPH_ROWS[-1], 0, [0] * pages_for(GRAPH_ROWS[-1]), [])])
            card.graph_bytes = memory.peak - memory.live
        return runner

    monkeypatch.setattr(backend, "Runner", runner_with_graphs)
    monkeypatch.setattr(backend, "gpu_memory", lambda device: GpuMemory(CARD, CARD))
    monkeypatch.setattr(backend.TorchBackend, "_least_over_ranks", lambda self, count: count)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (CARD - memory.peak - card.graph_bytes, CARD))
    monkeypatch.setattr(distributed, "all_reduce", lambda x: None)
    monkeypatch.setattr(distributed, "all_gather", lambda shares, own: None)
    with memory:
        yield card


def crowd_of_every_kind():
    """A full step: 255 streams at the end of their context, and a prompt that is scored."""
    kinds = [{"top_p": 0.9}, {"top_k": 100_000}, {"top_k": 20, "top_p": 0.8}, {}]
    length = CONFIG.max_model_len
    history = list(range(length))
    pages = list(range(pages_for(length)))
    chunks = []
    for stream in range(255):
        params = SamplingParams(**kinds[stream // 64], repetition_penalty=1.05, logit_bias={1: 1.0})
        draw = Draw(params, 0, history, length, 1, logprobs=20, banned=[1], allowed=b"\xff")
        chunks.append(Chunk([0], length - 1, pages, [draw]))
    rows = backend.DEFAULT_STEP_TOKENS - len(chunks)
    scores = [Draw(SamplingParams(), 0, history, at, length, logprobs=20, given=0) for at in range(1, rows + 1)]
    return [*chunks, Chunk([0] * rows, 0, pages, scores)]


def test_it_fits_cards_of_23_and_a_half_gib_with_the_manual_s_figures(counted):
    rank = Rank(0, int(flag("tensor-parallel-size")))
    model = dummy_model(QWEN2_72B | GPTQ_INT4)
    loaded = backend.TorchBackend(CONFIG, model, 151_646, lambda *_: None, torch.device("meta"), rank)
    assert loaded.info.page_count * PAGE_SIZE >= CONFIG.max_model_len

    counted.memory.peak = counted.memory.live
    loaded.step([], crowd_of_every_kind())
    unused = CONFIG.gpu_memory_utilization * CARD - counted.memory.peak - counted.graph_bytes
    assert unused > 0.95 * GPU_MARGIN_BYTES  # the rehearsed step was as large as this one

    weight_bytes = loaded.transformer.weights.bytes
    page_bytes = loaded.transformer.sizes.pages
    figures = [
        f"**{weight_bytes / GIB:.2f} GiB**",
        f"**{page_bytes // PAGE_SIZE // 1024} KiB**",
        f"**{loaded.step_bytes / GIB:.2f} GiB**",
    ]
    demand = Demand(loaded.transformer.sizes, PAGE_SIZE, None, loaded.info.max_step_tokens, CONFIG.max_num_seqs)
    for total in (CARD, 40 * GIB, 48 * GIB, 80 * GIB):
        pages = (
            GpuMemory(total, total).pools(CONFIG, weight_bytes, loaded.step_bytes, demand, CONFIG.max_model_len).pages
        )
        thousands = pages * PAGE_SIZE // 1000
        sequences = pages // pages_for(CONFIG.max_model_len)
        figures.append(f"| {pages * page_bytes / GIB:.1f} GiB | {thousands},000 | {sequences} |")
    assert all(figure in MANUAL for figure in figures), "\n".join(figures)
