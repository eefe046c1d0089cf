import functools
from contextlib import ExitStack, closing

import pytest

from tests.cluster.conftest import ray_home  # noqa: F401 (a fixture)
from tests.features.subjects import Subject


@pytest.fixture(scope="module")
def subject_of(tmp_path_factory):
    """Gives the subject for a kind of model, each made once."""
    with ExitStack() as cleanup:
        yield functools.cache(lambda kind: cleanup.enter_context(closing(Subject(tmp_path_factory.mktemp(kind), kind))))
