"""Mistral's own tokenizer file."""

import base64
import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.integrations.mistral.tokenizer import MistralConverter

from headrace.checkpoints.gguf.splitting import SPLITTINGS
from headrace.checkpoints.text_assets import load_text_assets
from headrace.errors import CheckpointError
from headrace.text.chat_template import ChatTemplate
from tests.checkpoints.gguf.test_tokenizers import HARD_TEXTS
from tests.support.models.checkpoint_tools import edit_json

SPECIALS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]


def write_tekken(folder, version="v13"):
    """Like the published ones, it lists more pieces than the model knows, and fewer special tokens."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trained.train_from_iterator(HARD_TEXTS, trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet))
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    pieces = [bytes([byte]) for byte in range(256)]
    pieces += [bytes(map(byte_of.get, trained.id_to_token(rank))) for rank in range(256, trained.get_vocab_size())]
    pattern = SPLITTINGS["tekken"].patterns[0]
    edit_json(
        folder / "tekken.json",
        config={"pattern": pattern, "version": version, "default_vocab_size": 800, "default_num_special_tokens": 40},
        vocab=[{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(pieces)],
        special_tokens=[{"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(SPECIALS)],
    )
    return folder / "tekken.json"


def test_it_gives_the_ids_that_transformers_does(tmp_path):
    reference = MistralConverter(str(write_tekken(tmp_path))).converted()
    assets = load_text_assets(tmp_path)
    assert assets.tokenizer.get_vocab_size() == 800
    assert assets.eos_token_ids == {2}
    for text in [*HARD_TEXTS, "[INST]Hi[/INST]<SPECIAL_9></s>"]:
        ids = assets.tokenizer.encode(text).ids
        assert ids == [1, *reference.encode(text, add_special_tokens=False).ids]
        assert assets.tokenizer.decode(ids[1:], skip_special_tokens=False) == text


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        (
            "v11",
            "<s>[INST]A[/INST][TOOL_CALLS]f[CALL_ID]abc123def[ARGS]{}</s>[TOOL_RESULTS]abc123def[TOOL_CONTENT]B"
            "[/TOOL_RESULTS]C</s>[AVAILABLE_TOOLS]TOOLS[/AVAILABLE_TOOLS][INST]D[/INST]",
        ),
        (
            "v13",
            "<s>[AVAILABLE_TOOLS]TOOLS[/AVAILABLE_TOOLS][INST]A[/INST][TOOL_CALLS]f[ARGS]{}</s>[TOOL_RESULTS]B"
            "[/TOOL_RESULTS]C</s>[INST]D[/INST]",
        ),
    ],
)
def test_its_version_says_how_a_chat_is_written(tmp_path, version, expected):
    write_tekken(tmp_path, version)
    assets = load_text_assets(tmp_path)
    tools = [{"type": "function", "function": {"name": "f"}}]
    call = {"id": "abc123def", "function": {"name": "f", "arguments": {}}}
    messages = [
        {"role": "user", "content": "A"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "B", "tool_call_id": "abc123def"},
        {"role": "assistant", "content": "C"},
        {"role": "user", "content": "D"},
    ]
    template = ChatTemplate(assets.chat_templates["default"], assets.special_tokens)
    assert template.render(messages, variables={"tools": tools}) == expected.replace(
        "]TOOLS[", f"]{json.dumps(tools)}["
    )


def test_another_version_has_only_the_template_that_it_is_given(tmp_path):
    write_tekken(tmp_path, "v7")
    assert load_text_assets(tmp_path).chat_templates == {}
    write_tekken(tmp_path, "v13")
    (tmp_path / "chat_template.jinja").write_text("given")
    assert load_text_assets(tmp_path).chat_templates == {"default": "given"}


@pytest.mark.parametrize("changes", [{"remove": ["special_tokens"]}, {"special_tokens": []}, {"vocab": [{}]}])
def test_a_file_that_lacks_a_part_is_refused(tmp_path, changes):
    edit_json(write_tekken(tmp_path), **changes)
    with pytest.raises(CheckpointError, match=r"tekken\.json is "):
        load_text_assets(tmp_path)
