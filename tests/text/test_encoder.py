import contextvars

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, pre_tokenizers, processors

from headrace.checkpoints.text_assets import load_text_assets
from headrace.tenants import Tenant, current_tenant
from headrace.text.encoder import Encoder
from tests.support.models.toy_tokenizers import BOS, EOS, byte_level, sentencepiece

FRAGMENTS = ["<s>", "</s>", "<|a|>", "<x>", "<x", "x>", "<", " ", "  ", "\n", "a", "b", "pass", "12", "鹭"]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)


def with_prefix_space():
    tokenizer = byte_level()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    return tokenizer


FAMILIES = [byte_level, with_prefix_space, sentencepiece, lambda: sentencepiece(metaspace=True)]
added_tokens = st.builds(
    AddedToken,
    st.sampled_from(["<x>", "<x", "<x><s>", "a<", "x>", "\n<x>", "b"]),
    **dict.fromkeys(["lstrip", "rstrip", "single_word", "normalized", "special"], st.booleans()),
)


class Watched:
    """A tokenizer that notes the texts which it is given."""

    def __init__(self):
        self._tokenizer = byte_level()
        self.texts = []

    def encode_batch_fast(self, texts, **options):
        self.texts += texts
        return self._tokenizer.encode_batch_fast(texts, **options)

    def __getattr__(self, name):
        return getattr(self._tokenizer, name)


@settings(max_examples=300)
@given(st.sampled_from(FAMILIES), st.lists(added_tokens, max_size=3), st.lists(texts, min_size=1, max_size=6))
@example(byte_level, [AddedToken("<x>", lstrip=True, normalized=False, special=True)], ["a <x>"])
@example(
    byte_level,
    [AddedToken("b", normalized=False, special=True), AddedToken("<x", single_word=True, normalized=False)],
    ["<xb"],
)
@example(byte_level, [AddedToken("<x><s>", normalized=False)], ["<x><s>"])
def test_ids_are_the_tokenizers_own_whatever_its_added_tokens(family, added, batch):
    tokenizer = family()
    tokenizer.add_tokens(added)
    encoder = Encoder(tokenizer, capacity=2000)
    for text in batch * 2:
        assert encoder.encode(text, add_special_tokens=False) == tokenizer.encode(text, add_special_tokens=False).ids


@pytest.fixture(scope="module")
def real_pair(real_folder):
    from transformers import AutoTokenizer

    return Encoder(load_text_assets(real_folder).tokenizer), AutoTokenizer.from_pretrained(real_folder)


@given(st.lists(st.sampled_from(["<|im_start|>", "<|im_end|>", "<|im_", " The", *FRAGMENTS]) | st.text()).map("".join))
def test_ids_of_a_real_model_are_those_of_transformers(real_pair, text):
    encoder, reference = real_pair
    assert encoder.encode(text) == reference.encode(text)


def test_a_shared_system_prompt_is_tokenised_once():
    encoder = Encoder(tokenizer := Watched())
    for question in ("one", "two"):
        encoder.encode(f"<|system|>Be brief.<|user|>{question}")
    assert tokenizer.texts == ["<|system|>Be brief.", "<|user|>one", "<|user|>two"]


def test_tenants_share_no_segments():
    encoder = Encoder(tokenizer := Watched())

    def encode_as(name):
        current_tenant.set(Tenant(name))
        encoder.encode("secret")

    for name in ("a", "b", "a"):
        contextvars.copy_context().run(encode_as, name)
    assert tokenizer.texts == ["secret"] * 2


def test_salts_share_no_segments():
    encoder = Encoder(tokenizer := Watched())
    for salt in ("a", "b", None, "a"):
        encoder.encode("secret", cache_salt=salt)
    assert tokenizer.texts == ["secret"] * 3


def test_the_cache_is_bounded_and_keeps_what_is_in_use():
    encoder = Encoder(tokenizer := Watched(), capacity=2000)
    for question in [*range(100), 0]:
        encoder.encode(f"<|system|>Be brief.<|user|>{question}")
    assert tokenizer.texts.count("<|system|>Be brief.") == 1
    assert tokenizer.texts.count("<|user|>0") == 2


@pytest.mark.parametrize("text", ["a", "<s>a"])
def test_a_text_gets_exactly_one_bos(text):
    tokenizer = byte_level(bos=True)
    assert Encoder(tokenizer).encode(text) == [BOS, tokenizer.token_to_id("a")]


def test_tokens_that_the_tokenizer_appends_are_appended():
    tokenizer = byte_level()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", EOS)])
    assert Encoder(tokenizer).encode("a<|user|>b") == tokenizer.encode("a<|user|>b").ids
