"""The command at the top of docs/gpus.md, as its first rank, on a card that is capped at 23.5 GiB.

The other three ranks are absent, so the collectives are left out, and with them NCCL's own buffers.
"""

from collections.abc import Iterator
from unittest.mock import patch

import psutil
import torch
from torch import distributed

from benchmarks.gpu.setting import Row, Setting
from benchmarks.gpu.step_shapes import MAX_MODEL_LEN, dummy_backend
from headrace.backends.torch.memory_plan import worst_step
from headrace.backends.torch.sharding import Rank
from headrace.backends.torch.tiles import PAGE_SIZE
from tests.support.backends.dummy_models import dummy_model

GIB = 1 << 30
CARD_BYTES = 23.5 * GIB
SHARE = 0.6
RANKS = 4


def run(setting: Setting) -> Iterator[Row]:
    settings = {"max_num_batched_tokens": 64}
    if not setting.rehearsal:
        cap = min(CARD_BYTES / torch.cuda.mem_get_info()[1], 1.0)
        torch.cuda.set_per_process_memory_fraction(cap)
        settings = {"gpu_memory_utilization": SHARE * cap, "kv_cache_memory_bytes": None}

    before = _used_bytes(setting)
    with patch.object(distributed, "all_reduce", lambda *_: None), patch.object(distributed, "all_gather", _repeat):
        backend = dummy_backend(setting, dummy_model(setting.qwen2_72b_int4), Rank(0, RANKS), **settings)
        tokens = backend.info.page_count * PAGE_SIZE
        yield {
            "name": "plan",
            "weights_gib": backend.transformer.weights.bytes / GIB,
            "step_gib": backend.step_bytes / GIB,
            "kv_cache_gib": backend.info.page_count * backend.transformer.sizes.pages / GIB,
            "kv_cache_tokens": tokens,
            "passed": tokens >= MAX_MODEL_LEN,
        }
        backend.step([], [worst_step(backend.info.max_step_tokens, logprobs=20)])
    used = _used_bytes(setting) - before
    allowed = SHARE * CARD_BYTES
    yield {"name": "largest step", "used_gib": used / GIB, "allowed_gib": allowed / GIB, "passed": used <= allowed}


def _repeat(shares: list[torch.Tensor], own: torch.Tensor) -> None:
    for share in shares:
        share.copy_(own)


def _used_bytes(setting: Setting) -> int:
    if setting.rehearsal:
        return psutil.Process().memory_info().rss
    free, total = torch.cuda.mem_get_info()
    return total - free
