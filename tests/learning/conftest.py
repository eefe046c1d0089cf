import pytest
from huggingface_hub import constants

from tests.support.servers.server import ROOT


@pytest.fixture(scope="module", autouse=True)
def head_cache(tmp_path_factory):
    """Fitted heads go to a folder of the tests' own, and models stay where they are."""
    root = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(root))
        yield root / "headrace/classifiers"


@pytest.fixture(scope="session")
def bank():
    """Ten examples of each of four labels. A model wrote and labelled them."""
    return ROOT / "examples/bank-examples.csv"
