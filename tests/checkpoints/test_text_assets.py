import json
import subprocess
import sys

import pytest
import transformers

from headrace.checkpoints.text_assets import load_text_assets
from headrace.errors import CheckpointError
from headrace.text.detokenizer import decode
from headrace.text.vocabulary import Vocabulary
from tests.support.models.checkpoint_tools import edit_json
from tests.support.models.tiny_models import (
    BOS,
    CHAT_TEMPLATE,
    EOS,
    VOCAB_SIZE,
    tiny_tokenizer,
    write_tiny_model,
)

TEXTS = [
    "The river's mill turned 12,345.678 times; it'll turn again.  Won't it?\n\n",
    "def f(x):\r\n\tif x >= 1000:\n        return {'a': x**2}   # 2024\n",
    "白鹭立在水车旁。今天是2024年,天气很好。",
    "👩‍👩‍👧 🚀🚀 naïve ½ ٣٤ 🇳🇿",
    "   leading and trailing   ",
    "",
]


@pytest.fixture
def folder(tmp_path):
    return write_tiny_model(tmp_path, num_hidden_layers=1)


@pytest.mark.parametrize("in_tokenizer", [True, False])
@pytest.mark.parametrize("in_settings", [True, False])
def test_bos_is_added_exactly_when_transformers_adds_it(tmp_path, in_tokenizer, in_settings):
    write_tiny_model(tmp_path, add_bos=in_tokenizer)
    edit_json(tmp_path / "tokenizer_config.json", add_bos_token=in_settings)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(TEXTS[0])
    assert load_text_assets(tmp_path).tokenizer.encode(TEXTS[0]).ids == expected


def test_truncation_and_padding_left_from_training_are_dropped(folder):
    tokenizer = tiny_tokenizer().backend_tokenizer
    expected = tokenizer.encode(TEXTS[0]).ids
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=500)
    tokenizer.save(str(folder / "tokenizer.json"))
    assert load_text_assets(folder).tokenizer.encode(TEXTS[0]).ids == expected


def test_tokens_listed_only_in_the_settings_are_added(folder):
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={VOCAB_SIZE: {"content": "<tool>"}})
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode("a<tool>")
    assert load_text_assets(folder).tokenizer.encode("a<tool>").ids == expected
    assert expected[-1] == VOCAB_SIZE


def test_generation_ends_on_the_ids_of_every_source(folder):
    edit_json(folder / "config.json", eos_token_id=7)
    edit_json(folder / "generation_config.json", eos_token_id=[8, 9], temperature=0.6)
    assets = load_text_assets(folder)
    assert assets.eos_token_ids == {2, 7, 8, 9}
    assert assets.generation_defaults == json.loads((folder / "generation_config.json").read_text())


def test_special_tokens_come_in_old_spellings_too(folder):
    edit_json(folder / "tokenizer_config.json", bos_token={"content": BOS}, eos_token=None, add_bos_token=False)
    edit_json(folder / "special_tokens_map.json", eos_token={"content": EOS})
    assert load_text_assets(folder).special_tokens == {"bos_token": BOS, "eos_token": EOS}


def test_template_files_beat_templates_in_the_settings(folder):
    edit_json(folder / "tokenizer_config.json", chat_template="inline")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    assert load_text_assets(folder).chat_templates == {"default": CHAT_TEMPLATE, "tool_use": "tools"}


@pytest.mark.parametrize(
    ("setting", "expected"),
    [(None, {}), ("inline", {"default": "inline"}), ([{"name": "rag", "template": "x"}], {"rag": "x"})],
)
def test_templates_in_the_settings(folder, setting, expected):
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "tokenizer_config.json", chat_template=setting)
    assert load_text_assets(folder).chat_templates == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(folder, encoding):
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assets = load_text_assets(folder)
    assert (assets.chat_templates, assets.eos_token_ids) == ({"default": CHAT_TEMPLATE}, {2})


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "is missing"), ("{", "is not a tokenizer"), ("version https://git-lfs.github.com", "is a Git LFS pointer")],
)
def test_a_bad_tokenizer_file_is_named(folder, content, message):
    (folder / "tokenizer.json").unlink()
    if content:
        (folder / "tokenizer.json").write_text(content)
    with pytest.raises(CheckpointError, match=f"tokenizer.json {message}"):
        load_text_assets(folder)


def test_a_multimodal_model_keeps_its_ends_and_its_template_elsewhere(folder):
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "config.json", eos_token_id=None, text_config={"eos_token_id": [7, 8]})
    edit_json(folder / "processor_config.json", chat_template="older")
    assert load_text_assets(folder).chat_templates == {"default": "older"}
    edit_json(folder / "chat_template.json", chat_template="of the processor")
    assert load_text_assets(folder).chat_templates == {"default": "of the processor"}
    edit_json(folder / "tokenizer_config.json", chat_template="of the tokenizer")
    assets = load_text_assets(folder)
    assert (assets.chat_templates, assets.eos_token_ids) == ({"default": "of the tokenizer"}, {2, 7, 8})


WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "The",
    "the",
    "river",
    "mill",
    "##s",
    "'",
    "s",
    "naive",
    "naïve",
    "白",
]


@pytest.mark.parametrize("settings", [{}, {"do_lower_case": False}, {"strip_accents": False}])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", " \n"])
def test_a_list_of_words_is_read_as_transformers_reads_it(tmp_path, settings, line_end):
    (tmp_path / "vocab.txt").write_bytes("".join(word + line_end for word in WORDS).encode())
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    reference = transformers.BertTokenizer.from_pretrained(tmp_path)
    tokenizer = load_text_assets(tmp_path).tokenizer
    for text in TEXTS:
        encoding = tokenizer.encode("rivers [MASK]", text or "mills")
        expected = reference("rivers [MASK]", text or "mills")
        assert (encoding.ids, encoding.type_ids) == (expected.input_ids, expected.token_type_ids)
    assert decode(tokenizer.encode("the mills").ids, Vocabulary(tokenizer)) == "[CLS] the mills [SEP]"


def test_a_list_of_words_serves_only_berts_kind_of_tokenizer(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS[3:]))
    with pytest.raises(CheckpointError, match=r"vocab.txt is not a vocabulary: it lacks the token '\[UNK\]'"):
        load_text_assets(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="BertJapaneseTokenizer")
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is missing, which a BertJapaneseTokenizer needs"):
        load_text_assets(tmp_path)


@pytest.mark.parametrize(
    ("modules", "heavy"),
    [
        ("headrace.checkpoints.locate, headrace.checkpoints.text_assets", {"numpy", "huggingface_hub"}),
        ("headrace.models.load", {"tokenizers", "huggingface_hub"}),
    ],
)
def test_each_process_imports_only_what_it_needs(modules, heavy):
    loaded = subprocess.check_output([sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"], text=True)
    assert not heavy & set(loaded.split())
