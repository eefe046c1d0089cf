import io
import json
import subprocess
import sys

import pytest
import sentencepiece
import transformers

from headrace.checkpoints.locate import locate
from headrace.checkpoints.text_assets import load_text_assets
from headrace.errors import CheckpointError
from tests.support.models.checkpoint_tools import edit_json
from tests.support.models.gguf_models import smollm2_gguf, write_gguf
from tests.support.models.tiny_models import (
    BOS,
    CHAT_TEMPLATE,
    EOS,
    VOCAB_SIZE,
    tiny_model,
    tiny_tokenizer,
    write_tiny_model,
)
from tests.support.servers.peers import llama_cpp_source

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


def gguf_assets(tmp_path, **keys):
    metadata = {key if "." in key else f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return load_text_assets(write_gguf(tmp_path / "model.gguf", tiny_model(num_hidden_layers=1), metadata=metadata))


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


def test_a_gguf_file_alone_gives_all_the_assets(tmp_path):
    extra = {"tokenizer.chat_template.rag": "x", "tokenizer.chat_templates": ["rag"], "general.sampling.temp": 0.7}
    assets = gguf_assets(tmp_path, eot_token_id=9, **extra)
    assert assets.chat_templates == {"default": CHAT_TEMPLATE, "rag": "x"}
    assert assets.special_tokens == {"bos_token": BOS, "eos_token": EOS}
    assert assets.eos_token_ids == {0, 2, 9}
    assert assets.generation_defaults == {"temperature": 0.7}
    reference = tiny_tokenizer()
    for text in TEXTS:
        ids = assets.tokenizer.encode(f"{BOS}{text}{EOS}").ids
        assert ids == reference.encode(f"{BOS}{text}{EOS}")
        assert assets.tokenizer.decode(ids, skip_special_tokens=True) == text


@pytest.mark.parametrize(
    ("pre", "setting", "expected"),
    [("qwen2", None, []), ("llama-bpe", None, [1]), ("llama-bpe", False, []), ("smollm", True, [1])],
)
def test_gguf_adds_bos_by_its_key_or_else_by_its_family(tmp_path, pre, setting, expected):
    assert gguf_assets(tmp_path, pre=pre, add_bos_token=setting).tokenizer.encode("").ids == expected


def test_gguf_padding_tokens_stay_out_of_the_vocabulary(tmp_path):
    tokens = tiny_tokenizer().convert_ids_to_tokens(range(VOCAB_SIZE))
    assets = gguf_assets(tmp_path, tokens=[*tokens, "[PAD320]", "[PAD321]"], token_type=[1] * VOCAB_SIZE + [4, 5])
    assert assets.tokenizer.get_vocab_size() == VOCAB_SIZE


def test_an_unknown_gguf_tokenizer_is_refused_rather_than_guessed(tmp_path):
    with pytest.raises(CheckpointError, match=r"model\.gguf: tokenizer 'gpt2' of kind 'falcon' is not supported"):
        gguf_assets(tmp_path, pre="falcon")


@pytest.mark.parametrize("space_prefix", [True, False])
def test_a_gguf_vocabulary_with_scores_splits_as_sentencepiece_does(tmp_path, space_prefix):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*TEXTS[:2], *json.__doc__.splitlines()]),
        model_writer=trained,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=space_prefix,
        minloglevel=2,
    )
    reference = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    tokenizer = gguf_assets(
        tmp_path,
        model="llama",
        tokens=[reference.id_to_piece(i) for i in range(600)],
        scores=[reference.get_score(i) for i in range(600)],
        token_type=[2, 3, 3] + [6] * 256 + [1] * 341,
        add_space_prefix=space_prefix,
    ).tokenizer
    for text in [*TEXTS, io.__doc__]:
        assert tokenizer.encode(text).ids == reference.encode(text, add_bos=True)
        assert tokenizer.decode(tokenizer.encode(text).ids) == text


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


@pytest.mark.full
def test_smollm2_in_gguf_tokenises_as_on_the_hub():
    ours = load_text_assets(smollm2_gguf("Q4_0"))
    # AutoTokenizer would rebuild the published tokenizer as GPT-2's, without its splitting of digits.
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(locate("HuggingFaceTB/SmolLM2-135M-Instruct"))
    assert ours.chat_templates == {"default": reference.chat_template}
    for text in [*TEXTS, f"{BOS}user\nhi{EOS}\n", json.__doc__, subprocess.__doc__]:
        assert ours.tokenizer.encode(text).ids == reference.encode(text)


@pytest.mark.full
@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "qwen2", "gpt-2", "refact"])
def test_real_gguf_vocabularies_give_the_ids_that_llama_cpp_expects(name):
    """llama.cpp's source carries the vocabularies of these families, with texts and their ids."""
    path = llama_cpp_source() / f"models/ggml-vocab-{name}.gguf"
    tokenizer = load_text_assets(path).tokenizer
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        assert ids == [int(word) for word in line.split()]
        assert tokenizer.decode(ids) == text
