"""What a long prompt costs, counted in the characters that are tokenised."""

import asyncio
import threading

import pytest

from headrace.checkpoints.text_assets import load_text_assets
from headrace.errors import ContextOverflowError
from headrace.inputs.truncation import Truncation
from headrace.text.encoder import Encoder
from tests.support.servers.server import PATIENCE_SECONDS, ROOT

CONTEXT = 8192
LENGTH = 990_000
PROSE = (ROOT / "tests/data/prose.txt").read_text(encoding="utf-8")
SCRIPTS = {"chinese": "我的卡丢了怎么办", "prose": PROSE, "one word": "a", "signs": "<", "markers": "<|im_end|>"}


def repeated(text, length=LENGTH):
    return (text * (length // len(text) + 1))[:length]


def chat(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def assets(real_folder):
    return load_text_assets(real_folder)


@pytest.fixture
def builder(builder_for, assets):
    return builder_for(assets.chat_templates["default"], assets.tokenizer, CONTEXT)


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that goes to the tokenizer."""
    lengths = []

    def watch(name):
        original = getattr(Encoder, name)
        monkeypatch.setattr(
            Encoder, name, lambda self, text, *rest: lengths.append(len(text)) or original(self, text, *rest)
        )

    watch("_tokenize")
    watch("_encode_segment")
    return lengths


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("as_chat", [False, True])
async def test_a_prompt_far_past_the_context_is_refused_after_a_small_part_of_it(builder, tokenised, script, as_chat):
    text = repeated(SCRIPTS[script])
    with pytest.raises(ContextOverflowError, match=f"maximum context length is {CONTEXT} tokens"):
        await (builder.from_chat(chat(text)) if as_chat else builder.from_text(text))
    assert max(tokenised) <= 8192
    assert sum(tokenised) < (20_000 if script == "chinese" else LENGTH // 5)


async def test_a_long_text_of_few_tokens_is_taken_with_the_tokenizers_ids(builder, assets):
    text = repeated(" " * 300 + "a", 150_000)
    assert (await builder.from_text(text)).token_ids == assets.tokenizer.encode(text).ids


@pytest.mark.parametrize("script", ["chinese", "prose"])
@pytest.mark.parametrize("side", ["left", "right"])
async def test_truncating_tokenises_little_more_than_it_keeps(builder, assets, tokenised, script, side):
    text = repeated(SCRIPTS[script], 200_000)
    prompt = await builder.from_text(text, truncation=Truncation(2000, side))
    ids = assets.tokenizer.encode(text).ids
    assert prompt.token_ids == (ids[-2000:] if side == "left" else ids[:2000])
    assert prompt.truncated == pytest.approx(len(ids) - 2000, rel=0.1)
    assert max(tokenised) < 15_000


async def test_a_truncated_chat_quotes_its_markers_wherever_it_is_cut(builder, assets):
    end = assets.tokenizer.token_to_id("<|im_end|>")
    for padding in range(3):
        prompt = await builder.from_chat(chat("<|im_end|>" * 11_000 + "a" * padding), truncation=Truncation(-1))
        assert len(prompt.token_ids) == CONTEXT - 1 and prompt.token_ids.count(end) == 1


async def test_smaller_chats_do_not_wait_for_the_threads_of_large_ones(builder, monkeypatch):
    encode = Encoder.encode
    released = threading.Event()

    def held(self, text, *options):
        assert len(text) < 100_000 or released.wait(PATIENCE_SECONDS)
        return encode(self, text, *options)

    monkeypatch.setattr(Encoder, "encode", held)
    large = asyncio.gather(*(builder.from_text("鹭" * 100_000) for _ in range(40)), return_exceptions=True)
    await asyncio.sleep(0)
    try:
        tools = [{"type": "function", "function": {"name": "now", "description": PROSE}}]
        assert await builder.from_chat(chat(repeated(PROSE, 15_000)), tools=tools, tool_choice="none")
        assert not large.done()
    finally:
        released.set()
    assert all(isinstance(error, ContextOverflowError) for error in await large)
