"""Models with random weights and no files, from their settings alone."""

from dataclasses import replace

from headrace.checkpoints.dummy import DummyCheckpoint
from headrace.models.load import build_model


class _InForm(DummyCheckpoint):
    """For the forms that no config.json can name, such as GGUF's."""

    def __init__(self, config, form):
        super().__init__(config)
        self._form = form

    def matrix(self, layer, outputs, inputs, transposed=False):
        matrix = super().matrix(layer, outputs, inputs)
        return replace(matrix, form=self._form) if "_proj" in layer else matrix


def dummy_model(config, form=None):
    return build_model(_InForm(config, form) if form else DummyCheckpoint(config))
