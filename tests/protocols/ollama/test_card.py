"""What Ollama's listings read in a model's files."""

from headrace.protocols.ollama.card import read_card
from tests.support.models.checkpoint_tools import edit_json


def test_a_context_length_that_is_left_at_its_default_is_shown(tmp_path):
    text_config = {"model_type": "gemma3_text", "num_hidden_layers": 34}
    edit_json(tmp_path / "config.json", model_type="gemma3", text_config=text_config)
    info = read_card(tmp_path).model_info
    assert (info["gemma3.context_length"], info["gemma3.block_count"]) == (131072, 34)
