"""Kinds of step, and back ends with random weights to run them on."""

from typing import Any, NamedTuple

import numpy as np

from benchmarks.gpu.setting import Setting
from headrace.backends.interface import Chunk, Draw
from headrace.backends.torch.backend import TorchBackend
from headrace.backends.torch.device import claim_device
from headrace.backends.torch.sharding import Rank
from headrace.backends.torch.tiles import PAGE_SIZE, pages_for
from headrace.config import EngineConfig
from headrace.models.blocks import Model
from headrace.sampling import SamplingParams

GREEDY = SamplingParams(temperature=0)
MAX_MODEL_LEN = 10000


class StepShape(NamedTuple):
    sequences: int
    shared: int  # cached tokens that they have in common, in whole pages
    own: int  # cached tokens of each
    new: int
    drafted: int = 0  # of the new ones

    @property
    def rows(self) -> int:
        return self.sequences * self.new

    @property
    def positions(self) -> int:
        """That the step reads from the cache, each counted once."""
        return self.shared + self.sequences * (self.own + self.new)

    @property
    def mean_seen(self) -> float:
        """The positions that a row attends to."""
        return self.shared + self.own + (self.new + 1) / 2

    def chunks(self, vocabulary: int, params: SamplingParams = GREEDY) -> list[Chunk]:
        """Each draws after its last sure token and after each drafted one. A draw's history is the whole sequence."""
        random = np.random.default_rng(0)
        cached = self.shared + self.own
        length = cached + self.new
        sure = length - self.drafted
        prefix = random.integers(vocabulary, size=self.shared).tolist()
        prefix_pages = self.shared // PAGE_SIZE
        own_pages = pages_for(length) - prefix_pages
        chunks = []
        for index in range(self.sequences):
            tokens = prefix + random.integers(vocabulary, size=self.own + self.new).tolist()
            first_page = prefix_pages + index * own_pages
            pages = [*range(prefix_pages), *range(first_page, first_page + own_pages)]
            draws = [Draw(params, index, tokens, at, sure) for at in range(sure, length + 1)]
            chunks.append(Chunk(tokens[cached:], cached, pages, draws, self.drafted))
        return chunks


def step_shapes(setting: Setting) -> dict[str, StepShape]:
    real = {
        "1 stream": StepShape(1, 0, 512, 1),
        "1 long stream": StepShape(1, 0, 8192, 1),
        "1 stream with a draft": StepShape(1, 0, 512, 5, drafted=4),
        "64 streams": StepShape(64, 0, 512, 1),
        "50 streams, one prefix": StepShape(50, 736, 41, 1),
        "148 rows of a long prompt": StepShape(1, 0, 8192, 148),
        "10 prompts, one prefix": StepShape(10, 736, 14, 27),
        "1 prompt": StepShape(1, 0, 0, 2048),
    }
    return setting.choose(
        real, {"streams with drafts": StepShape(2, 32, 5, 2, drafted=1), "prompt": StepShape(1, 0, 0, 8)}
    )


def other_body_shapes(setting: Setting) -> dict[str, StepShape]:
    real = {"32 streams": StepShape(32, 0, 1500, 1), "1 prompt": StepShape(1, 0, 0, 512)}
    return setting.choose(real, {"streams": StepShape(2, 0, 5, 1)})


def dummy_backend(setting: Setting, model: Model, rank: Rank | None = None, **settings: Any) -> TorchBackend:
    settings.setdefault("kv_cache_memory_bytes", setting.choose(3 << 30, 1 << 23))
    settings["threads"] = setting.choose(None, 1)
    config = EngineConfig(
        model="the random model", load_format="dummy", device=setting.device, max_model_len=MAX_MODEL_LEN, **settings
    )
    device = claim_device(config, Rank())
    return TorchBackend(config, model, model.vocabulary_size, lambda done, total: None, device, rank or Rank())


def fill_cache(backend: TorchBackend, shape: StepShape, chunks: list[Chunk]) -> None:
    """Computes all that comes before the chunks."""
    most = backend.info.max_step_tokens
    for index, chunk in enumerate(chunks):
        cached = chunk.draws[0].history[: chunk.start]
        for start in range(shape.shared if index else 0, chunk.start, most):
            backend.step([], [Chunk(cached[start : start + most], start, chunk.pages, [])])
