"""Models of real sizes with no files, to be placed on the meta device."""

from dataclasses import replace

from headrace.checkpoints.dummy import DummyCheckpoint
from headrace.models.load import build_model

GPTQ_INT4 = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}}
QWEN2_7B = {
    "model_type": "qwen2",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "rope_theta": 1e6,
}
QWEN2_72B = QWEN2_7B | {
    "hidden_size": 8192,
    "intermediate_size": 29696,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}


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
