from types import SimpleNamespace

import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def launches(monkeypatch):
    """Makes models use the Triton-language kernels, whose launches are listed here and not run."""
    import triton

    from headrace.backends.torch import transformer
    from headrace.backends.torch.kernels import fused

    made = []

    def record(kernel, *arguments, grid, warmup, **constants):
        made.append(SimpleNamespace(name=kernel.__name__, grid=grid, **constants))

    monkeypatch.setattr(triton.JITFunction, "run", record)
    monkeypatch.setattr(transformer, "kernels_for", lambda device: fused)
    return made
