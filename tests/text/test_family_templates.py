"""The chat templates of each family: the published ones, and ours for the files that Ollama converts without one."""

import json

import pytest

from headrace import reply_syntax
from headrace.checkpoints.gguf.chat_templates import read_chat_templates
from tests.support.models.toy_tokenizers import byte_level
from tests.support.servers.peers import llama_cpp_source

pytestmark = pytest.mark.full

THINK = "<think>"
PUBLISHED = {
    "GLM-4.6": (reply_syntax.GLM, THINK),
    "GLM-4.7-Flash": (reply_syntax.GLM, THINK),
    "HuggingFaceTB-SmolLM3-3B": (reply_syntax.HERMES, THINK),
    "LFM2.5-8B-A1B": (reply_syntax.LFM2, THINK),
    "Mistral-Small-3.2-24B-Instruct-2506": (reply_syntax.MISTRAL, None),
    "Qwen3-Coder": (reply_syntax.QWEN_XML, None),
    "Qwen3.5-4B": (reply_syntax.QWEN_XML, THINK),
    "google-gemma-2-2b-it": (reply_syntax.HERMES, None),
    "google-gemma-4-31B-it": (reply_syntax.GEMMA, "<|channel>thought"),
    "google-gemma-4-31B-it-interleaved": (reply_syntax.GEMMA, "<|channel>thought"),
    "ibm-granite-granite-3.3-2B-Instruct": (reply_syntax.GRANITE_LIST, THINK),
    "ibm-granite-granite-4.0": (reply_syntax.HERMES, None),
    "ibm-granite-granite-4.1": (reply_syntax.HERMES, None),
    "microsoft-Phi-3.5-mini-instruct": (reply_syntax.HERMES, None),
    "mistralai-Ministral-3-14B-Reasoning-2512": (reply_syntax.MISTRAL, "[THINK]"),
    "openai-gpt-oss-120b": (reply_syntax.HARMONY, None),
    "unsloth-mistral-Devstral-Small-2507": (reply_syntax.MISTRAL, None),
}
STAND_INS = {
    "gemma3": "google-gemma-2-2b-it",
    "gemma4": "google-gemma-4-31B-it",
    "gptoss": "openai-gpt-oss-120b",
    "lfm2": "LFM2.5-Instruct",
    "mistral3": "mistralai-Ministral-3-14B-Reasoning-2512",
    "qwen35": "Qwen3.5-4B",
}

PROPERTIES = {
    "town": {"type": "string", "description": "Where to"},
    "by": {"type": "string", "enum": ["rail", "road"]},
    "hours": {"type": "integer"},
    "stops": {"type": "array", "items": {"type": "string"}},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["town"]}
TOOLS = [
    {"type": "function", "function": {"name": "travel", "description": "Goes", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "rest", "description": "Stays", "parameters": {"type": "object"}}},
]
ARGUMENTS = json.dumps({"town": "Uppsala", "hours": 2, "stops": ["Ås"]})

SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "Where now?"}
ANSWER = {"role": "assistant", "content": "Northward.", "reasoning": "Hm."}
CALL = {
    "role": "assistant",
    "reasoning": "Hm.",
    "tool_calls": [{"id": "abc123def", "type": "function", "function": {"name": "travel", "arguments": ARGUMENTS}}],
}
RESULT = {"role": "tool", "tool_call_id": "abc123def", "content": "Arrived safely"}
CHATS = [
    [SYSTEM, QUESTION],
    [SYSTEM, QUESTION, ANSWER, QUESTION],
    [SYSTEM, QUESTION, CALL, RESULT],
    [SYSTEM, QUESTION, CALL, RESULT, ANSWER, QUESTION],
]


def published(name):
    return (llama_cpp_source() / f"models/templates/{name}.jinja").read_text(encoding="utf-8")


def stand_in(architecture):
    return read_chat_templates({"general.architecture": architecture})["default"]


@pytest.mark.parametrize("name", PUBLISHED)
async def test_a_published_template_shows_its_syntax_and_all_of_a_chat(name, builder_for):
    builder = builder_for(published(name))
    prompt = await builder.from_chat(CHATS[-1], tools=TOOLS)
    tags = builder.chat.think_tags
    assert (prompt.reply.calls, tags and tags.opening) == PUBLISHED[name]
    for words in ("Be brief.", "Where to", "Where now?", "Uppsala", "Arrived safely", "Northward."):
        assert words in prompt.text


@pytest.mark.parametrize("architecture", STAND_INS)
@pytest.mark.parametrize(
    "variables", [{}, {"enable_thinking": True, "reasoning_effort": "high"}, {"enable_thinking": False}]
)
async def test_our_template_writes_what_the_published_one_does(architecture, variables, builder_for):
    tokenizer = byte_level()
    if architecture == "lfm2":  # its syntax is known by this token
        tokenizer.add_special_tokens([reply_syntax.LFM2.opening])
    ours = builder_for(stand_in(architecture), tokenizer)
    theirs = builder_for(published(STAND_INS[architecture]), tokenizer)
    tools = None if architecture == "qwen35" else TOOLS  # ours describes them in headrace's own words
    for chat in CHATS:
        options = {"tools": tools, "chat_template_kwargs": variables}
        expected = await theirs.from_chat(chat, **options)
        prompt = await ours.from_chat(chat, **options)
        assert (prompt.text, prompt.reply.calls) == (expected.text, expected.reply.calls)


def test_a_base_model_from_llama_cpps_converter_gets_no_template():
    assert read_chat_templates({"general.architecture": "gemma3", "general.type": "model"}) == {}
