import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from tests.backends.cpu.conftest import instruction_set  # noqa: F401 (a fixture)
from tests.support.models.adapters import write_adapter
from tests.support.models.families import TOKENS, write_family
from tests.support.models.tiny_models import reference_logits


class Adapted(NamedTuple):
    model: object  # transformers', without the adapter
    base: Path
    adapter: Path
    logits: np.ndarray  # PEFT's, for `TOKENS`


@pytest.fixture(scope="session")
def adapted(tmp_path_factory):
    """Gives the tiny model of a family with one of its adapters, each made once. Tests must not change them."""

    @functools.cache
    def base(name):
        folder = tmp_path_factory.mktemp(name)
        return write_family(folder, name), folder

    @functools.cache
    def write(name="llama", seed=0):
        model, folder = base(name)
        adapter = tmp_path_factory.mktemp("adapter")
        return Adapted(model, folder, adapter, reference_logits(write_adapter(adapter, model, seed), TOKENS))

    return write
