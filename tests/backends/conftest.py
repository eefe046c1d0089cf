from contextlib import ExitStack

import pytest

from headrace.backends.load import load_backend
from headrace.config import EngineConfig

# What every back end must pass is in test_contract.py.
BACKENDS = [
    pytest.param({"backend": "cpu", "quantization": "none"}, id="native"),
    pytest.param({"backend": "torch", "device": "cpu", "threads": 1}, id="torch"),
    pytest.param(
        {"backend": "torch", "device": "cpu", "tensor_parallel_size": 2}, id="two ranks", marks=pytest.mark.full
    ),
    pytest.param({"backend": "torch", "device": "cuda"}, id="gpu", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module", params=BACKENDS)
def make_backend(request):
    with ExitStack() as stack:

        def make(path, tokenizer_size=1 << 30, **settings):
            config = EngineConfig(model=str(path), **{"kv_cache_memory_bytes": 1 << 24} | request.param | settings)
            backend = load_backend(config, str(path), tokenizer_size, lambda done, total: None)
            if config.tensor_parallel_size > 1:
                stack.callback(backend.close)
            return backend

        yield make
