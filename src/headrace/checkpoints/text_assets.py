"""The parts of a checkpoint that deal with text: its tokenizer, chat templates and ends of generation."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

from headrace.checkpoints.files import read_json, read_optional_json, read_text, validate
from headrace.checkpoints.gguf.chat_templates import read_chat_templates
from headrace.checkpoints.gguf.header import read_header
from headrace.checkpoints.gguf.tokenizer import build_tokenizer
from headrace.checkpoints.gguf.vocabulary import Vocabulary, read_vocabulary
from headrace.checkpoints.layout import PROCESSOR_FILES, TEKKEN, TOKENIZER, TOKENIZER_FILES, WORD_LIST
from headrace.checkpoints.tekken import TEKKEN_TOKENS, read_tekken
from headrace.checkpoints.wordpiece import wordpiece_tokenizer
from headrace.errors import CheckpointError

_GGUF_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
    "mirostat": "mirostat",
    "xtc_probability": "xtc_probability",
}
# Older models have no generation_config.json, and keep these in config.json.
_GENERATION_KEYS = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty"),
    *("max_new_tokens", "min_new_tokens", "no_repeat_ngram_size", "num_beams"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "stop_strings"),
)
_BERT_TOKENIZERS = ("BertTokenizer", "DistilBertTokenizer")
_BERT_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "cls", "sep", "pad", "mask")}


@dataclass(frozen=True)
class TextAssets:
    tokenizer: Tokenizer  # adds BOS where the model wants one; never truncates or pads
    chat_templates: dict[str, str]  # by name; the usual one is "default"
    special_tokens: dict[str, str]  # "bos_token", "eos_token" and so on, as templates know them
    eos_token_ids: frozenset[int]
    generation_defaults: dict[str, Any]  # generation_config.json as it is


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _AddedToken(msgspec.Struct):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


class _TokenizerConfig(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | None = None
    added_tokens_decoder: dict[str, _AddedToken] = {}


class _BertSettings(msgspec.Struct):
    """What tokenizer_config.json adds to a list of words."""

    tokenizer_class: str | None = None
    do_lower_case: bool = True
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True
    do_basic_tokenize: Literal[True] = True


class _Wrapper(msgspec.Struct):
    """A multimodal model's config.json."""

    text_config: dict[str, Any] | None = None


class _Ends(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


def load_text_assets(path: Path) -> TextAssets:
    return _from_folder(path) if path.is_dir() else _from_gguf(path)


def _from_gguf(path: Path) -> TextAssets:
    metadata = read_header(path, vocabulary=True).metadata
    vocabulary = read_vocabulary(metadata, path)
    tokenizer = build_tokenizer(vocabulary, metadata.get("general.architecture"), path)
    named = {
        "bos_token": vocabulary.bos_token_id,
        "eos_token": vocabulary.eos_token_id,
        "unk_token": vocabulary.unknown_token_id,
        "pad_token": vocabulary.padding_token_id,
    }
    texts = {name: vocabulary.token(token_id) for name, token_id in named.items()}
    special_tokens = {name: text for name, text in texts.items() if text}
    generation = _gguf_generation(metadata, vocabulary)
    return TextAssets(tokenizer, read_chat_templates(metadata), special_tokens, vocabulary.end_ids(), generation)


def _gguf_generation(metadata: dict[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
    generation: dict[str, Any] = {}
    for ours, theirs in _GGUF_SAMPLING_KEYS.items():
        value = metadata.get(f"general.sampling.{theirs}")
        if isinstance(value, float):
            generation[ours] = float(f"{value:.6g}")  # 0.7 comes as 0.699999988
        elif value is not None:
            generation[ours] = value
    if vocabulary.suppress_tokens:
        generation["suppress_tokens"] = vocabulary.suppress_tokens
    return generation


def _from_folder(folder: Path) -> TextAssets:
    model_config = read_optional_json(folder / "config.json")  # a tokenizer's own folder has none
    text_config = validate(model_config, _Wrapper, folder / "config.json").text_config or {}
    ends = read_eos_ids(model_config, folder / "config.json") + read_eos_ids(text_config, folder / "config.json")
    generation_path = folder / "generation_config.json"
    if generation_path.exists():
        generation = read_json(generation_path)
        ends += read_eos_ids(generation, generation_path)
    else:
        generation = {key: model_config[key] for key in _GENERATION_KEYS if model_config.get(key) is not None}

    settings = read_optional_json(folder / "tokenizer_config.json")
    config = validate(settings, _TokenizerConfig, folder / "tokenizer_config.json")
    special_tokens = _special_tokens(settings)
    if "added_tokens_decoder" not in settings:  # an older export, for which transformers prefers this file
        special_tokens |= _special_tokens(read_optional_json(folder / "special_tokens_map.json"))
    templates = _chat_templates(folder, config)
    source = next((name for name in TOKENIZER_FILES if (folder / name).exists()), TOKENIZER)
    if source == WORD_LIST:
        tokenizer = _read_word_list(folder / WORD_LIST, settings, special_tokens)
    elif source == TEKKEN:
        tokenizer, own_templates = read_tekken(folder / TEKKEN)
        templates = own_templates | templates
        special_tokens = TEKKEN_TOKENS | special_tokens
    else:
        tokenizer = _read_tokenizer(folder / TOKENIZER)
        _follow_class(tokenizer, settings)
    # Some exports list added tokens only in tokenizer_config.json.
    for token in config.added_tokens_decoder.values():
        if tokenizer.token_to_id(token.content) is None:
            tokenizer.add_tokens([AddedToken(**msgspec.structs.asdict(token))])
    eos = tokenizer.token_to_id(special_tokens["eos_token"]) if "eos_token" in special_tokens else None
    if eos is not None:
        ends.append(eos)
    return TextAssets(tokenizer, templates, special_tokens, frozenset(ends), generation)


def _read_tokenizer(path: Path) -> Tokenizer:
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{path} is not a tokenizer: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _follow_class(tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    """Where tokenizer.json and tokenizer_config.json disagree, transformers goes by the latter."""
    kind = str(settings.get("tokenizer_class")).removesuffix("Fast")
    splitter = tokenizer.pre_tokenizer
    if kind in ("XLMRobertaTokenizer", "CamembertTokenizer") and isinstance(splitter, pre_tokenizers.Metaspace):
        # Otherwise a text that ends with a space or a newline gets a token for it.
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), splitter])
    lowers_case = settings.get("do_lower_case")
    normalizer = tokenizer.normalizer
    if (
        kind in _BERT_TOKENIZERS
        and isinstance(normalizer, normalizers.BertNormalizer)
        and isinstance(lowers_case, bool)
    ):
        normalizer.lowercase = lowers_case


def _read_word_list(path: Path, settings: dict[str, Any], special_tokens: dict[str, str]) -> Tokenizer:
    bert = validate(settings, _BertSettings, path.with_name("tokenizer_config.json"))
    if bert.tokenizer_class and bert.tokenizer_class.removesuffix("Fast") not in _BERT_TOKENIZERS:
        raise CheckpointError(f"{path.with_name(TOKENIZER)} is missing, which a {bert.tokenizer_class} needs")
    named = _BERT_TOKENS | special_tokens
    tokens = [line.rstrip(" \t") for line in read_text(path).removesuffix("\n").split("\n")]
    try:
        tokenizer = wordpiece_tokenizer(
            tokens,
            unknown=named["unk_token"],
            opening=named["cls_token"],
            separator=named["sep_token"],
            lowercase=bert.do_lower_case,
            strip_accents=bert.strip_accents,
            split_chinese=bert.tokenize_chinese_chars,
        )
    except ValueError as error:
        raise CheckpointError(f"{path} is not a vocabulary: {error}") from None
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in named.values() if token in tokens])
    return tokenizer


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: token for key, token in tokens.items() if key.endswith("_token") and isinstance(token, str)}


def _chat_templates(folder: Path, config: _TokenizerConfig) -> dict[str, str]:
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(path) for name, path in files.items()}
    for path in (folder / name for name in PROCESSOR_FILES):  # a multimodal model may keep its only template there
        if not config.chat_template:
            config = validate(read_optional_json(path), _TokenizerConfig, path)
    if isinstance(config.chat_template, str):
        return {"default": config.chat_template}
    return {entry.name: entry.template for entry in config.chat_template or []}


def read_eos_ids(config: dict[str, Any], source: Path) -> list[int]:
    ids = validate(config, _Ends, source).eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or [])
