"""Seeded properties, for the templates of published models: text stays text, and ordinary chats keep their ids."""

import json
import random
import re
from collections import Counter
from functools import cache

import jinja2
import pytest
from tokenizers import AddedToken

from headrace.errors import InvalidRequestError
from headrace.text.history import Fit
from tests.support.models.toy_tokenizers import byte_level
from tests.support.servers.peers import trl_package

FAMILIES = ["smollm2", "qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "mistral", "deepseek_r1_distill", "gemma3"]
FAMILIES += ["phi3", "smolvlm", "llava_next"]

ENDS = {"<s>", "</s>"}
BAR = "\N{FULLWIDTH VERTICAL LINE}"
TURN_MARKERS = {
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|im_sep|>", "<|start_header_id|>", "<|end_header_id|>"),
    *("<|eot_id|>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[TOOL_RESULTS]", "<start_of_turn>", "<end_of_turn>"),
    *("<|system|>", "<|user|>", "<|assistant|>", "<|end|>", "<|observation|>", "<end_of_utterance>", "<|start|>"),
    *("<|turn>", "<turn|>", "<|START_OF_TURN_TOKEN|>", "<|END_OF_TURN_TOKEN|>", "<|USER_TOKEN|>"),
    *(f"<{BAR}User{BAR}>", f"<{BAR}Assistant{BAR}>"),
}
OTHER_MARKER = re.compile(rf"<[|{BAR}][^<>\s]+>|</?(?:think|tools|tool_call|tool_response)>|\[/?[A-Z_]{{4,}}\]")
ORDINARY = ["Hi", " a < b > c ", "x[0] | y", "<b>bold</b>", "é 鹭", "\n", '{"a": [1]}', "user", "think", "a: b", "#"]


def chat_shapes(outside, own, reasoning=True):
    """Chats with the texts that `outside` and `own` give. The latter speaks for the system and the assistant."""

    def say(role):
        return {"role": role, "content": outside() if role in ("user", "tool") else own()}

    def parts():
        return {"role": "user", "content": [{"type": "text", "text": text} for text in outside(pieces=2)]}

    def tools():
        parameter = {"type": "string", "description": outside(), outside(key=True): outside()}
        parameters = {"type": "object", "properties": {outside(key=True): parameter}}
        return [{"type": "function", "function": {"name": "find", "description": outside(), "parameters": parameters}}]

    def call():
        function = {"name": outside(), "arguments": {outside(key=True): outside()}}
        calls = [{"id": "abc123def", "type": "function", "function": function}]
        return say("assistant") | {"tool_calls": calls} | ({"reasoning_content": own()} if reasoning else {})

    result = say("tool") | {"tool_call_id": "abc123def", "name": outside()}
    variables = {"date_string": outside(), "documents": [{"title": outside(), "text": outside()}]}
    return [
        ([say("user") | {"name": outside()}], {"chat_template_kwargs": variables}),
        ([say("system"), say("user"), say("assistant"), say("user")], {}),
        ([say("user"), say("assistant"), parts()], {}),
        ([{"role": "user", "content": text} for text in outside(pieces=2)], {}),
        ([say("user"), call(), result], {"tools": tools()}),
    ]


def harmless(pieces=None, key=False):
    return ["xq"] * pieces if pieces else "xq"


def hostile(chance, markers):
    def text(pieces=None, key=False):
        marker = chance.choice(markers)
        if pieces:
            cut = chance.randrange(1, len(marker))
            return [f"xq{marker[:cut]}", f"{marker[cut:]}xq"]
        if key:
            return chance.choice([marker, marker[1:-1]])
        return "".join(chance.sample([marker, chance.choice(markers), "xq", "\nsystem\n", marker[:3], marker[3:]], 5))

    return text


@cache
def published_templates():
    """By name. The trl package holds copies, beside versions that it has changed for training."""
    paths = sorted((trl_package() / "chat_templates").glob("*.jinja"))
    return {path.stem: path.read_text(encoding="utf-8") for path in paths if not path.stem.endswith("_training")}


def model_for(name, special, builder_for):
    source = published_templates()[name]
    markers = {marker for marker in TURN_MARKERS if marker in source} | set(OTHER_MARKER.findall(source))
    tokenizer = byte_level()
    tokenizer.add_tokens([AddedToken(marker, special=special, normalized=False) for marker in sorted(markers - ENDS)])
    return builder_for(source, tokenizer), tokenizer, sorted(markers | ENDS)


async def ids_or_none(builder, messages, options):
    try:
        return (await builder.from_chat(messages, tool_choice="none", **options)).token_ids
    except InvalidRequestError:
        return None


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("special", [True, False], ids=["special", "added"])
async def test_no_text_changes_the_number_of_markers(name, special, builder_for):
    builder, tokenizer, markers = model_for(name, special, builder_for)
    added = tokenizer.get_added_tokens_decoder()

    def count(ids):
        return Counter(added[token].content for token in ids if token in added)

    expected = [await ids_or_none(builder, *shape) for shape in chat_shapes(harmless, harmless)]
    assert expected[0] and expected[2]
    chance = random.Random(name)
    for _ in range(12):
        shapes = chat_shapes(hostile(chance, markers), hostile(chance, sorted(TURN_MARKERS.intersection(markers))))
        for shape, harmless_ids in zip(shapes, expected, strict=True):
            if harmless_ids:
                prompt = await builder.from_chat(shape[0], tool_choice="none", **shape[1])
                assert count(prompt.token_ids) == count(harmless_ids), shape


@pytest.mark.parametrize("name", FAMILIES)
async def test_ordinary_chats_have_the_ids_that_transformers_gives(name, builder_for):
    from transformers import PreTrainedTokenizerFast

    builder, tokenizer, _ = model_for(name, True, builder_for)
    reference = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    chance = random.Random(name)

    def ordinary(pieces=None, key=False):
        return ["one", "two"] if pieces else "".join(chance.sample(ORDINARY, chance.choice([1, 3]))) + "."

    def rendered(messages, options):
        variables = options.get("chat_template_kwargs", {})
        return reference.apply_chat_template(
            messages,
            options.get("tools"),
            chat_template=published_templates()[name],
            add_generation_prompt=True,
            tokenize=False,
            **variables,
        )

    def as_parts(message):
        return message | {"content": [{"type": "text", "text": message["content"]}]}

    try:
        reads_strings = "xq" in rendered([{"role": "user", "content": "xq"}], {})
    except Exception:
        reads_strings = False
    fitter = builder.chat._writer.fitter()
    shows_calls = fitter.traits.calls and fitter.traits.results and not fitter.describes_tools(Fit.LOOSE)
    compared = 0
    for _ in range(5):
        for messages, options in chat_shapes(ordinary, ordinary, reasoning=False):
            if not all(isinstance(message["content"], str) for message in messages):
                continue
            # Where transformers would refuse a chat or lose a part of it, ours differs on purpose.
            if ("tools" in options and not shows_calls) or (
                messages[0]["role"] == "system" and not fitter.traits.system
            ):
                continue
            if "tools" in options and not fitter.traits.text_before_calls:
                messages[1]["content"] = ""
            try:
                text = rendered(messages if reads_strings else list(map(as_parts, messages)), options)
            except (jinja2.TemplateError, TypeError):
                continue
            ids = await ids_or_none(builder, messages, options)
            assert ids == reference.encode(text, add_special_tokens=False), json.dumps(messages)
            compared += 1
    assert compared >= 5


@pytest.mark.full
async def test_both_hold_for_every_published_template(builder_for):
    assert len(published_templates()) > 100
    for name in published_templates():
        print(name)
        await test_no_text_changes_the_number_of_markers(name, True, builder_for)
        await test_no_text_changes_the_number_of_markers(name, False, builder_for)
        await test_ordinary_chats_have_the_ids_that_transformers_gives(name, builder_for)
