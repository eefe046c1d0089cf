import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from tests.support.models.families import TOKENS, write_family
from tests.support.models.tiny_models import reference_logits


class Written(NamedTuple):
    folder: Path
    logits: np.ndarray  # transformers', for `TOKENS`


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """Gives the tiny model of a family, which is made once. Tests must not change it."""

    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        return Written(folder, reference_logits(write_family(folder, name), TOKENS))

    return write
