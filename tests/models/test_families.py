"""What each family makes of a checkpoint, computed by the plain interpreter, against transformers."""

import numpy as np
import pytest

from headrace.models.load import load_model, outline_model
from tests.support.models.checkpoint_tools import relative_error
from tests.support.models.families import FAMILIES, TOKENS
from tests.support.models.interpreter import interpreted_logits

EXACT = 2e-5  # the relative error that the order of sums in float32 leaves

each_family = pytest.mark.parametrize("name", FAMILIES)


def error_of(path, expected, **options):
    return relative_error(interpreted_logits(load_model(path, **options), TOKENS), expected)


@each_family
def test_each_family_computes_what_transformers_does(written, name):
    assert error_of(*written(name)) < EXACT


@each_family
def test_the_settings_alone_give_the_shapes_and_finite_dummy_weights(written, name):
    folder = written(name).folder
    shapes = [matrix.shape for matrix in load_model(folder).matrices]
    dummy = load_model(folder, "dummy")
    assert [matrix.shape for matrix in outline_model(folder).matrices] == shapes
    assert [matrix.shape for matrix in dummy.matrices] == shapes
    assert np.isfinite(interpreted_logits(dummy, TOKENS[:4])).all()
