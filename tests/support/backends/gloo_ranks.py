"""A rank that runs many models in turn. It imports no transformers, so that it starts quickly."""

import os

import numpy as np
import torch
from torch import distributed

from headrace.backends.torch.backend import TorchBackend
from headrace.backends.torch.sharding import Rank
from headrace.config import EngineConfig
from headrace.models.load import load_model
from tests.support.backends.torch_backend import step_logprobs


def save_logprobs(number, ranks, folder, names, tokens):
    """For the model in each `folder / name`, rank 0 writes `step_logprobs` to `name.npy` beside it."""
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", (folder / "store").as_uri(), world_size=ranks, rank=number)
    config = EngineConfig(model="m", kv_cache_memory_bytes=1 << 22, max_num_batched_tokens=64)
    for name in names:
        model = load_model(folder / name)
        backend = TorchBackend(config, model, 1 << 30, lambda *_: None, torch.device("cpu"), Rank(number, ranks))
        logprobs = step_logprobs(backend, tokens, model.vocabulary_size)
        if number == 0:
            np.save(folder / f"{name}.npy", logprobs)
    distributed.destroy_process_group()
