"""Capturing CUDA graphs."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

Launches = Callable[[], object]


def capture(steps: Sequence[Launches]) -> list[Launches]:
    """What replays each step. The graphs share their working memory, so give the largest first."""
    pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    replays: list[Launches] = []
    with _no_collection():
        for step in steps:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step()  # compiling kernels and setting up cuBLAS and NCCL cannot be captured
            graph = torch.cuda.CUDAGraph()
            # Entering waits for the device. NCCL's watchdog calls CUDA from its own thread, which the default forbids.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                step()
            replays.append(graph.replay)
    return replays


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an old graph or event during a capture would spoil it."""
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
