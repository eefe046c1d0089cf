"""Random parts to compose models of, and the CPU back end on such a model."""

from dataclasses import replace
from unittest import mock

import numpy as np

from headrace.backends.cpu import backend as backend_module
from headrace.models.blocks import (
    Attention,
    Embedding,
    Experts,
    KeyValues,
    LayerNorm,
    Linear,
    Mlp,
    Model,
    RmsNorm,
    Router,
)
from tests.support.backends.matrices import stored_matrix
from tests.support.backends.native import cpu_backend

WIDTH, HEAD, VOCABULARY, CONTEXT = 72, 32, 90, 48
TOKENS = [7 * index % VOCABULARY for index in range(29)]


class Parts:
    def __init__(self):
        self._rng = np.random.default_rng(0)

    def matrix(self, outputs, inputs=WIDTH):
        return stored_matrix("float32", (outputs, inputs), self._rng)

    def vector(self, size, mean=0.0):
        return self._rng.uniform(mean - 0.5, mean + 0.5, size).astype(np.float32)

    def linear(self, outputs, inputs=WIDTH):
        return Linear(self.matrix(outputs, inputs), self.vector(outputs))

    def rms(self, width=WIDTH):
        return RmsNorm(self.vector(width, 1.0), 0.01)

    def layer_norm(self):
        return LayerNorm(self.vector(WIDTH, 1.0), self.vector(WIDTH), 0.01)

    def mlp(self, activation="silu", gated=True):
        return Mlp(self.linear(100) if gated else None, self.linear(100), self.linear(WIDTH, 100), activation)

    def experts(self, count=6, top_k=2, norm=None, **mlp):
        return Experts(Router(self.linear(count), top_k, norm=norm), tuple(self.mlp(**mlp) for _ in range(count)))

    def attention(self, key_values=None):
        key_values = key_values or KeyValues(self.linear(HEAD), self.linear(HEAD), 1, HEAD)
        return Attention(self.linear(HEAD), key_values, self.linear(WIDTH, HEAD), 1, HEAD**-0.5, None)

    def model(self, *blocks, **changes):
        model = Model(Embedding(self.matrix(VOCABULARY)), list(blocks), self.rms(), self.linear(VOCABULARY), CONTEXT)
        return replace(model, **changes)


def backend_of(model, threads=2, **config):
    with mock.patch.object(backend_module, "load_configured", return_value=model):
        return cpu_backend("in memory", threads=threads, kv_cache_memory_bytes=1 << 20, **config)


def hidden_states(backend, *chunks):
    assert backend.step([], chunks) == []
    return backend.hidden_states().copy()
