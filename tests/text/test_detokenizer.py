from codecs import getincrementaldecoder

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders

from headrace.errors import CheckpointError
from headrace.text.detokenizer import Detokenizer
from headrace.text.vocabulary import Vocabulary
from tests.support.models.toy_tokenizers import BOS, SPECIAL_TOKENS, byte_level, sentencepiece, spell

BYTE_LEVEL, SENTENCEPIECE = byte_level(), sentencepiece()
FIRST_BYTE = len(SPECIAL_TOKENS)  # in both, the 256 bytes come next


def decode(tokenizer, tokens, prompt=(), skip_special_tokens=True):
    detokenizer = Detokenizer(Vocabulary(tokenizer), prompt, skip_special_tokens)
    return "".join(map(detokenizer.push, tokens)) + detokenizer.finish()


@given(st.lists(st.integers(0, BYTE_LEVEL.get_vocab_size() - 1)), st.booleans())
def test_any_byte_level_ids_decode_as_the_tokenizer_decodes_them(tokens, skip):
    assert decode(BYTE_LEVEL, tokens, skip_special_tokens=skip) == BYTE_LEVEL.decode(tokens, skip_special_tokens=skip)


@pytest.mark.parametrize("tokenizer", [BYTE_LEVEL, SENTENCEPIECE, sentencepiece(metaspace=True)])
@given(st.text("ab ps\n鹭é🙂"), st.data())
def test_prompt_and_completion_join_to_the_whole_text_wherever_the_ids_are_cut(tokenizer, text, data):
    tokens = tokenizer.encode(text).ids
    cut = data.draw(st.integers(0, len(tokens)))
    prompt_text = "".join(map(Detokenizer(Vocabulary(tokenizer)).push, tokens[:cut]))
    assert prompt_text + decode(tokenizer, tokens[cut:], prompt=tokens[:cut]) == tokenizer.decode(tokens)


@pytest.mark.parametrize("tokenizer", [BYTE_LEVEL, SENTENCEPIECE])
@given(st.lists(st.binary(max_size=2) | st.sampled_from("é鹭🙂").map(str.encode)).map(b"".join))
def test_any_bytes_come_out_as_soon_as_pythons_own_decoder_gives_them(tokenizer, data):
    detokenizer, reference = Detokenizer(Vocabulary(tokenizer), [FIRST_BYTE]), getincrementaldecoder("utf-8")("replace")
    assert [detokenizer.push(FIRST_BYTE + byte) for byte in data] == [reference.decode(bytes([byte])) for byte in data]
    assert detokenizer.finish() == reference.decode(b"", final=True)


def test_every_token_of_a_real_vocabulary_reads_as_the_tokenizer_reads_it(real_folder):
    tokenizer = Tokenizer.from_file(str(real_folder / "tokenizer.json"))
    vocabulary = Vocabulary(tokenizer)
    tokens = range(vocabulary.size)
    assert len(tokens) == 49152
    assert [vocabulary.text(t) for t in tokens] == [tokenizer.decode([t], skip_special_tokens=False) for t in tokens]


def test_an_unfinished_character_waits_for_its_last_byte():
    detokenizer = Detokenizer(Vocabulary(BYTE_LEVEL))
    pieces = [detokenizer.push(BYTE_LEVEL.token_to_id(spell(data))) for data in (b" \xe9\xb9", b"\xad")]
    assert pieces == [" ", "鹭"]


def test_a_completion_keeps_its_leading_spaces():
    tokens = [SENTENCEPIECE.token_to_id(piece) for piece in ("▁▁▁▁", "pass")]
    assert decode(SENTENCEPIECE, tokens, prompt=SENTENCEPIECE.encode("for x in y:\n").ids) == "    pass"


def test_the_space_that_sentencepiece_puts_before_a_text_is_dropped():
    assert decode(SENTENCEPIECE, [SENTENCEPIECE.token_to_id("▁a")] * 2, prompt=[BOS]) == "a a"


def test_a_decoder_of_another_family_is_refused_by_name():
    tokenizer = byte_level()
    tokenizer.decoder = decoders.CTC()
    with pytest.raises(CheckpointError, match="CTC"):
        Vocabulary(tokenizer)
