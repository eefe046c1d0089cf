import pytest

from headrace.backends.cpu import kernels


@pytest.fixture(params=kernels.supported_instruction_sets())
def instruction_set(request, monkeypatch):
    """Runs the test on each build of the kernels that this CPU supports."""
    monkeypatch.setenv("HEADRACE_ISA", request.param)
    yield kernels.select()
    monkeypatch.undo()
    kernels.select()
