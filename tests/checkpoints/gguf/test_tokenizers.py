import base64
import io
import json
import subprocess
import unicodedata

import gguf
import pytest
import sentencepiece
import transformers
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from headrace.checkpoints.gguf.header import read_header
from headrace.checkpoints.gguf.splitting import SPLITTINGS
from headrace.checkpoints.gguf.vocabulary import read_vocabulary
from headrace.checkpoints.locate import locate
from headrace.checkpoints.text_assets import load_text_assets
from headrace.errors import CheckpointError
from tests.checkpoints.test_text_assets import TEXTS
from tests.support.models import llama_cpp
from tests.support.models.gguf_models import smollm2_gguf
from tests.support.models.tiny_models import BOS, CHAT_TEMPLATE, EOS, VOCAB_SIZE, tiny_tokenizer
from tests.support.servers.peers import llama_cpp_source

HARD_TEXTS = [*TEXTS, "HTTPServer camelCase I'M DON'T it's a//\n/b .\n\n/c 1234567", json.__doc__]


def byte_level_keys(tokenizer):
    bpe = json.loads(tokenizer.to_str())["model"]
    tokens = sorted(bpe["vocab"], key=bpe["vocab"].get)
    merges = [" ".join(merge) for merge in bpe["merges"]]
    return {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "merges": merges,
        "token_type": [3] * 3 + [1] * (len(tokens) - 3),
    }


def write_vocabulary(path, architecture="llama", **keys):
    """A key without a dot is the tokenizer's."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(
                key if "." in key else f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value)
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def gguf_assets(tmp_path, **keys):
    usual = {"bos_token_id": 1, "eos_token_id": 2, "tokenizer.chat_template": CHAT_TEMPLATE}
    usual |= byte_level_keys(tiny_tokenizer().backend_tokenizer)
    return load_text_assets(write_vocabulary(tmp_path / "model.gguf", **usual | keys))


def vocabulary_with(tokens, architecture, **keys):
    """`tokens` are by id."""
    listed = [tokens.get(token_id, "a") for token_id in range(max(tokens) + 1)]
    metadata = {f"tokenizer.ggml.{key}": value for key, value in ({"model": "gpt2", "tokens": listed} | keys).items()}
    return read_vocabulary(metadata | {"general.architecture": architecture}, "model.gguf")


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


@pytest.mark.parametrize("stated", [{}, {"pre": "default"}])
@pytest.mark.parametrize(
    ("architecture", "tokens", "pre"),
    [
        ("gptoss", {0: "a"}, "gpt-4o"),
        ("mistral3", {0: "a"}, "tekken"),
        ("qwen35", {0: "a"}, "qwen35"),
        ("llama", {3: "[INST]"}, "tekken"),
        ("llama", {128006: "<|start_header_id|>"}, "llama-bpe"),
        ("phi3", {100257: "<|endoftext|>"}, "dbrx"),
    ],
)
def test_a_file_that_names_no_splitting_gets_that_of_its_vocabulary(architecture, tokens, pre, stated):
    assert vocabulary_with(tokens, architecture, **stated).pre == pre


def test_an_unknown_vocabulary_that_names_no_splitting_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="of kind 'default' is not supported"):
        gguf_assets(tmp_path, pre="default")


@pytest.mark.parametrize(
    ("tokens", "keys", "ends"),
    [
        (["<|user|>", "<|end|>"], {"pre": "gpt-4o"}, {1}),
        (["<|return|>", "<|end|>", "<|call|>"], {"pre": "gpt-4o"}, {0, 2}),
        (["<|user|>", "<|assistant|>", "<|observation|>"], {"pre": "glm4"}, {0, 2}),
        (["a", "b", "c"], {"eos_token_id": 0, "eos_token_ids": (0, 2)}, {0, 2}),
    ],
)
def test_each_family_ends_its_turn_in_its_own_way(tokens, keys, ends):
    assert vocabulary_with(dict(enumerate(tokens)), "llama", **keys).end_ids() == ends


def test_ollamas_gemma_4_merges_by_rank_though_it_claims_scores(tmp_path):
    tokens = ["<unk>", "<bos>", "<eos>", "a", "b", "c", "ab", "bc", "▁"]
    keys = {"tokens": tokens, "merges": ["b c", "a b"], "scores": [0.0] * 7 + [-1.0] * 2, "add_bos_token": False}
    tokenizer = gguf_assets(tmp_path, model="llama", pre="gemma4", **keys).tokenizer
    assert tokenizer.encode("abc a").tokens == ["<bos>", "a", "bc", "▁", "a"]


@pytest.mark.parametrize(("architecture", "first"), [("gemma2", []), ("gemma3", []), ("llama", ["▁"])])
def test_gemma_gets_no_leading_space_though_ollama_does_not_say_so(tmp_path, architecture, first):
    tokens = ["<unk>", "<bos>", "<eos>", "a", "▁"]
    tokenizer = gguf_assets(
        tmp_path, architecture=architecture, model="llama", tokens=tokens, scores=[0.0] * 5
    ).tokenizer
    assert tokenizer.encode("a").tokens == ["<bos>", *first, "a"]


def test_gemmas_turn_markers_are_special_whatever_the_file_says(tmp_path):
    tokens = ["<unk>", "<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"]
    assets = gguf_assets(tmp_path, model="llama", tokens=tokens, scores=[0.0] * 5, add_space_prefix=False)
    assert assets.tokenizer.encode("<start_of_turn><end_of_turn>").ids == [1, 3, 4]
    assert assets.eos_token_ids == {2, 4}


@pytest.mark.parametrize(("word", "expected"), [("▁A", ["A", "##b"]), ("▁c", ["a", "##b"])])
def test_wordpiece_keeps_case_if_its_vocabulary_does(tmp_path, word, expected):
    tokens = ["[UNK]", "[CLS]", "[SEP]", "▁a", "b", word]
    tokenizer = gguf_assets(tmp_path, model="bert", tokens=tokens).tokenizer
    encoding = tokenizer.encode("Ab", "a")
    assert encoding.tokens == ["[CLS]", *expected, "[SEP]", "a", "[SEP]"]
    assert encoding.type_ids == [0, 0, 0, 0, 1, 1]


@pytest.mark.full
def test_smollm2_in_gguf_tokenises_as_on_the_hub():
    ours = load_text_assets(smollm2_gguf("Q4_0"))
    # AutoTokenizer would rebuild the published tokenizer as GPT-2's, without its splitting of digits.
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(locate("HuggingFaceTB/SmolLM2-135M-Instruct"))
    assert ours.chat_templates == {"default": reference.chat_template}
    for text in [*TEXTS, f"{BOS}user\nhi{EOS}\n", json.__doc__, subprocess.__doc__]:
        assert ours.tokenizer.encode(text).ids == reference.encode(text)


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["llama-spm", "llama-bpe", "qwen2", "gpt-2", "refact", "qwen35", "gemma-4", "phi-3", "bert-bge"]
)
def test_real_gguf_vocabularies_give_the_ids_that_llama_cpp_expects(name):
    """llama.cpp's source carries the vocabularies of these families, with texts and their ids."""
    path = llama_cpp_source() / f"models/ggml-vocab-{name}.gguf"
    tokenizer = load_text_assets(path).tokenizer
    separator = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        if name == "qwen35" and not unicodedata.is_normalized("NFC", text):
            continue  # transformers composes accents first, as we do; llama.cpp does not
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        assert ids == [int(word) for word in line.split()]
        assert name == "bert-bge" or tokenizer.decode(ids) == text


@pytest.mark.full
@pytest.mark.parametrize("pre", sorted(SPLITTINGS.keys() - {"pixtral"}))  # llama.cpp keeps that one's mistake
def test_each_splitting_is_llama_cpps(tmp_path, pre):
    """The merges were learnt on unsplit text, so they cross any boundary that is missed."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1200, special_tokens=["<0>", "<1>", "<2>"], initial_alphabet=alphabet)
    trained.train_from_iterator(TEXTS * 20 + HARD_TEXTS[-2:-1] * 20 + HARD_TEXTS, trainer)
    path = write_vocabulary(tmp_path / "model.gguf", **byte_level_keys(trained) | {"pre": pre})
    tokenizer = load_text_assets(path).tokenizer
    assert [tokenizer.encode(text).ids for text in HARD_TEXTS] == llama_cpp.tokenize(path, HARD_TEXTS)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "chat"),
    [
        ("phi-3", "<|user|>\nHi <|end|>\n<|assistant|>\n Hello<|endoftext|> a"),
        ("gemma-4", '<|turn>user\nHi\n\n<turn|>\n<|turn>model\n<|tool_call>call:f{a:<|"|> <b>  c<|"|>}'),
        ("nomic-bert-moe", "  \N{LATIN SMALL LIGATURE FI}ne\tday "),
    ],
)
def test_special_tokens_and_ends_are_llama_cpps(name, chat):
    path = llama_cpp_source() / f"models/ggml-vocab-{name}.gguf"
    assets = load_text_assets(path)
    texts = [chat, *TEXTS[:3]]
    assert [assets.tokenizer.encode(text).ids for text in texts] == llama_cpp.tokenize(path, texts, add_special=True)
    by_html_tag = {assets.tokenizer.token_to_id("</s>")}  # llama.cpp stops there even if the file names another end
    assert assets.eos_token_ids - by_html_tag == llama_cpp.end_tokens(path) - by_html_tag


@pytest.mark.full
def test_ollama_keeps_a_unigrams_character_map_in_base64(tmp_path):
    metadata = read_header(llama_cpp_source() / "models/ggml-vocab-nomic-bert-moe.gguf").metadata
    letters = list(base64.b64encode(bytes(metadata["tokenizer.ggml.precompiled_charsmap"])).decode())
    keys = {"tokens": ["<pad>", "</s>", "<unk>", "▁fi"], "scores": [0.0] * 4, "precompiled_charsmap": letters}
    tokenizer = gguf_assets(tmp_path, model="t5", eos_token_id=1, **keys).tokenizer
    assert tokenizer.encode("\N{LATIN SMALL LIGATURE FI}").tokens == ["▁fi", "</s>"]


@pytest.mark.full
@pytest.mark.parametrize(
    "repo",
    [
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM3-3B",
        "ibm-granite/granite-4.0-350m",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "ibm-granite/granite-embedding-107m-multilingual",
    ],
)
def test_a_converted_tokenizer_gives_the_ids_that_transformers_gives(tmp_path, repo):
    folder = snapshot_download(repo, allow_patterns=["*.json", "*.txt", "*.model", "*.jinja"])
    ours = load_text_assets(llama_cpp.convert_vocabulary(folder, tmp_path / "model.gguf")).tokenizer
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    for text in HARD_TEXTS:
        assert ours.encode(text).ids == reference.encode(text)
    assert ours.encode(TEXTS[0], TEXTS[1]).ids == reference.encode(TEXTS[0], TEXTS[1])
