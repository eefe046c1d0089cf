import pytest

from headrace.backends.load import load_backend
from headrace.config import EngineConfig

# What every back end must pass is in test_contract.py.
BACKENDS = {"native": {"backend": "cpu", "quantization": "none", "kv_cache_memory_bytes": 1 << 24}}


@pytest.fixture(scope="session", params=BACKENDS)
def make_backend(request):
    def make(path, tokenizer_size=1 << 30, **settings):
        config = EngineConfig(model=str(path), **BACKENDS[request.param] | settings)
        return load_backend(config, str(path), tokenizer_size, lambda done, total: None)

    return make
