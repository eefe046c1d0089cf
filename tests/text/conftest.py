import pytest

from headrace.config import EngineConfig
from headrace.inputs.prompts import PromptBuilder
from headrace.text.chat_format import ChatFormat
from headrace.text.encoder import Encoder
from headrace.text.markers import AddedTokens
from tests.support.models.toy_tokenizers import EOS, byte_level


@pytest.fixture(scope="session")
def builder_for():
    """Makes a model's PromptBuilder, without an engine."""

    def make(template, tokenizer=None, context=100_000):
        tokenizer = tokenizer or byte_level()
        special_tokens = {"bos_token": "<s>", "eos_token": "</s>"}
        tokens = AddedTokens.of(tokenizer, [EOS])
        chat = ChatFormat({"default": template}, special_tokens, EngineConfig(model="none"), tokens)
        return PromptBuilder(Encoder(tokenizer), chat, tokenizer.get_vocab_size(), context)

    return make
