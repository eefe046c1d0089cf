import pytest

from tests.support.backends.scripted import BACKEND
from tests.support.servers.triton import CONFIG, add_model, real_triton


@pytest.fixture(scope="session")
def _real_triton(_shared_script, tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    config = CONFIG + 'parameters { key: "REPORT_CUSTOM_METRICS" value { string_value: "True" } }'
    engine_args = {"model": str(_shared_script.folder), "backend": BACKEND, "enforce_eager": "true"}
    add_model(folder / "models", "test", engine_args, config)
    # Triton cannot unload a model once it has itself rejected a streamed request's tensors, as some tests make it.
    with real_triton(folder / "models", folder, "--exit-timeout-secs=1") as server:
        yield server


@pytest.fixture
def inside(_real_triton, script):
    """The scripted model inside a real Triton."""
    return _real_triton


@pytest.fixture(params=["server", "inside"])
def either(request):
    """Our own server, and then a real Triton: what passes on both is how Triton's clients see it."""
    return request.getfixturevalue(request.param)
