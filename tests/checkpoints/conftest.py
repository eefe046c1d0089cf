import pytest
from huggingface_hub import constants, hf_api

from headrace.checkpoints.hub import remote
from tests.support.servers.hub import COMMIT, serve_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock hub and an empty cache, for this process and its children. `hub.snapshot` is where downloads go."""
    with serve_hub() as hub:
        hub.cache = tmp_path / "hub"
        hub.snapshot = hub.cache / "models--owner--model" / "snapshots" / COMMIT
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(hub.cache))
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(remote, "RETRY_PAUSES", (0, 0))
        yield hub
