"""How much of a GPU the KV cache gets."""

import pytest
import torch
from msgspec.structs import replace

from headrace.backends.fit import engine_bytes
from headrace.backends.memory import Demand, Pools
from headrace.backends.torch import backend
from headrace.backends.torch.memory_plan import GpuMemory
from headrace.backends.torch.sharding import Rank
from headrace.backends.torch.tiles import PAGE_SIZE
from headrace.backends.torch.transformer import Transformer
from headrace.backends.torch.weights import Weights
from headrace.config import EngineConfig
from headrace.errors import ConfigError
from headrace.models.load import load_model
from tests.support.backends.torch_backend import error_in_logits, step_logprobs, torch_backend
from tests.support.models.tiny_encoders import write_encoder
from tests.support.models.tiny_models import VOCAB_SIZE, reference_logits, tiny_model, write_tiny_model

MIB, GIB = 1 << 20, 1 << 30


def pages(free=80, **settings):
    """Of 1 MiB, on a card of 80 GiB, beside 10 GiB of weights and a step of 2 GiB."""
    demand = Demand(Pools(MIB), PAGE_SIZE, None, step_tokens=2048, sequences=256)
    card = GpuMemory(int(free * GIB), 80 * GIB)
    return card.pools(EngineConfig(model="m", **settings), 10 * GIB, 2 * GIB, demand, max_length=4096).pages


@pytest.mark.parametrize(
    ("settings", "gibibytes"),
    [
        ({"gpu_memory_utilization": 0.6}, 48 - 13),
        ({"gpu_memory_utilization": 1.0, "free": 79.5}, 80 - 13),
        ({}, 72 - 13),
        ({"free": 30}, 30 - 13),
        ({"kv_cache_memory_bytes": 65 * GIB}, 65),
    ],
)
def test_the_cache_gets_what_weights_a_step_and_the_margin_leave(settings, gibibytes):
    assert pages(**settings) == gibibytes * 1024


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"gpu_memory_utilization": 0.2, "max_model_len": 4096 * PAGE_SIZE},
            r"m needs at least 17.0 GiB on each GPU \(weights 10.0 GiB, working memory 3.0 GiB, KV cache 4.0 GiB\), "
            "but gpu_memory_utilization 0.2 allows 16.0 GiB of 80.0 GiB",
        ),
        ({"gpu_memory_utilization": 0.6, "free": 40}, "asks for 48.0 GiB of 80.0 GiB, but only 40.0 GiB is free"),
        ({"gpu_memory_utilization": 0.9, "free": 70, "speculative_config": {"model": "d"}}, "A draft model takes"),
        ({"kv_cache_memory_bytes": 70 * GIB}, "needs at least 83.0 GiB .* lower kv_cache_memory_bytes"),
        ({"kv_cache_memory_bytes": 5}, "one page of this model takes 1048576"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_numbers(settings, message):
    with pytest.raises(ConfigError, match=message):
        pages(**settings)


@pytest.mark.parametrize("write", [write_encoder, write_tiny_model])
def test_the_least_share_that_a_server_gives_a_model_is_one_that_its_engine_starts_with(tmp_path, write):
    write(tmp_path)
    model = load_model(tmp_path)
    config = EngineConfig(model="m", backend="torch", device="cuda", max_model_len=128)
    config = replace(config, gpu_memory_utilization=engine_bytes(config, model, 128) / (80 * GIB))
    outline = Transformer(model, Rank(), torch.float16, torch.device("meta"))
    demand = Demand(outline.sizes, PAGE_SIZE, None, step_tokens=2048, sequences=256)
    pools = GpuMemory(80 * GIB, 80 * GIB).pools(config, outline.weights.bytes, GIB, demand, max_length=128)
    assert pools.pages * PAGE_SIZE >= (128 if model.is_causal else 0)


@pytest.fixture
def made_up_card(monkeypatch):
    """The path that a GPU takes, on the CPU, with a card of 4 GiB from which a rehearsal of 600 tokens takes 1."""
    free = [4 * GIB]
    step = backend.TorchBackend.step

    def costly_step(self, copies, chunks):
        if len(chunks[0].draws) == 600:
            free[0] = 3 * GIB
        return step(self, copies, chunks)

    monkeypatch.setattr(backend.TorchBackend, "step", costly_step)
    monkeypatch.setattr(backend, "gpu_memory", lambda device: GpuMemory(free[0], 4 * GIB))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free[0], 4 * GIB))


def load_with_share(folder, share):
    return torch_backend(folder, kv_cache_memory_bytes=None, gpu_memory_utilization=share, max_num_batched_tokens=600)


def test_loading_rehearses_the_worst_step_and_gives_the_cache_what_is_left(made_up_card, tmp_path):
    loaded = load_with_share(write_tiny_model(tmp_path), 0.5 + 1 / 256)
    assert loaded.info.page_count == 16 * MIB // loaded.transformer.sizes.pages
    tokens = list(range(40))
    assert error_in_logits(step_logprobs(loaded, tokens, VOCAB_SIZE), reference_logits(tiny_model(), tokens)) < 3e-5


def test_a_step_that_does_not_fit_is_refused_before_any_weight_is_read(made_up_card, monkeypatch, tmp_path):
    monkeypatch.setattr(Weights, "load", lambda *_: pytest.fail("weights were read"))
    with pytest.raises(ConfigError, match=r"working memory 2\.0 GiB"):
        load_with_share(write_tiny_model(tmp_path), 0.4)
