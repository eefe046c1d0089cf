"""What a published template writes for a call, the grammar allows and the parser reads back."""

import datetime
import json
import random
from functools import cache
from typing import Any, Literal

import pydantic
import pytest
from llguidance import LLTokenizer
from tokenizers import AddedToken

from headrace.chat.events import Call, Reasoning, Text, parts_of
from headrace.chat.parser import ReplyParser
from headrace.engine.grammars.build import build_grammar
from headrace.engine.grammars.parser import compile_parser
from headrace.sampling import StructuredOutputsParams
from headrace.text.constraints import grammar_source
from tests.support.models.toy_tokenizers import EOS, byte_level
from tests.text.test_real_templates import published_templates

ENDS = ["<|im_end|>", "<|eot_id|>", "<|call|>", "<|observation|>", "<|tool_response>", "</s>", "<|end_of_text|>"]
TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
TAGS += [
    "<|tool_call>",
    "<tool_call|>",
    '<|"|>',
    "<|channel>",
    "<channel|>",
    "<|tool_call_start|>",
    "<|tool_call_end|>",
]
TAGS += ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|python_tag|>", "<|tool_call|>"]
TAGS += ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>"]

# No package that the tests fetch has these two, so they show only the marker, and the calls are written out.
BARE = "{% for m in messages %}<|user|>{{ m.content }}</s>{% endfor %}{{ '<|user|>' if add_generation_prompt }}"
OWN = {"granite3": BARE + "{# <|tool_call|> #}", "mistral_list": BARE + "{# [TOOL_CALLS] #}"}
NAMES = ["qwen2_5", "qwen3", "llama3_1", "qwen3_coder", "qwen3_5_think", "gemma4_v10", "gptoss", "glm4moe", "glm4_7"]
NAMES += ["mistral_medium_3_5", "lfm2_2_5_v4", "phi4_mini", "smollm2", *OWN]
for_each_syntax = pytest.mark.parametrize("name", NAMES)

STOP = {
    "type": "object",
    "properties": {
        "hours": {"type": "integer", "minimum": 1, "maximum": 9},
        "town": {"type": "string", "maxLength": 6},
    },
    "required": ["hours", "town"],
}
PARAMETERS = {
    "type": "object",
    "properties": {
        "by": {"enum": ["rail", "road"]},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "fast": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string", "maxLength": 30}, {"type": "null"}]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
        "text": {"type": "string"},
    },
    "required": ["by", "code"],
    "$defs": {"stop": STOP},
}
TOOLS = [
    {"type": "function", "function": {"name": "travel", "description": "Goes", "parameters": PARAMETERS}},
    {
        "type": "function",
        "function": {"name": "travel_home", "description": "Returns", "parameters": {"properties": {}}},
    },
]
GOOD = {"by": "rail", "code": "123", "fast": True, "note": None, "stops": [{"hours": 2, "town": "Ås"}]}
GOOD["text"] = 'Say "hi",\n<b>{1}</b>'
ASK = {"role": "user", "content": "Go."}
ANSWER = StructuredOutputsParams(
    json={"properties": {"name": {"type": "boolean"}}, "required": ["name"], "type": "object"}
)


@cache
def tokenizers(with_tags):
    tokenizer = byte_level()
    tokenizer.add_special_tokens([AddedToken(tag, normalized=False) for tag in TAGS * with_tags])
    added = {token.content: number for number, token in tokenizer.get_added_tokens_decoder().items() if number != EOS}
    return tokenizer, LLTokenizer(tokenizer.to_str(), eos_token=EOS), added


class Model:
    def __init__(self, name, builder_for, with_tags=True):
        self.tokenizer, self.lexicon, self.added = tokenizers(with_tags)
        self.builder = builder_for(OWN.get(name) or published_templates()[name], byte_level())

    async def start(self, constraint=None, tools=TOOLS, **options):
        self.tools = tools
        self.prompt = await self.builder.from_chat([ASK], tools=tools, **options)
        grammar = build_grammar(grammar_source(constraint, self.prompt.reply), self.added)
        self.unenforced = grammar.unenforced
        self.parser = compile_parser(self.lexicon, grammar.text)
        return self

    async def writes(self, *calls, **fields):
        """The reply that the template would show as this message."""
        listed = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
        results = [{"role": "tool", "content": "Done"} for _ in calls]
        messages = [ASK, {"role": "assistant", "tool_calls": listed, **fields}, *results]
        text = (await self.builder.from_chat(messages, tools=self.tools, **self.options)).text
        assert text.startswith(self.prompt.text), "the history has to begin as the prompt did, or the cache is lost"
        reply = text[len(self.prompt.text) :]
        ends = [*ENDS, "<|end|><|tool|>"]
        return reply[: min(reply.index(end) for end in ends if end in reply)]

    options = {"chat_template_kwargs": {"enable_thinking": True}}  # noqa: RUF012

    def allows(self, text):
        parser = self.parser.deep_copy()
        for token in [*self.tokenizer.encode(text).ids, EOS]:
            if not parser.compute_bitmask()[token // 8] >> token % 8 & 1:
                return False
            parser.consume_token(token)
        return True

    def parse(self, text):
        return parts_of(ReplyParser(self.prompt.reply).push(text, last=True))

    def calls_in(self, text):
        return [(part.name, json.loads(part.arguments)) for part in self.parse(text) if isinstance(part, Call)]


@for_each_syntax
@pytest.mark.parametrize("with_tags", [True, False], ids=["tokens", "spelled"])
@pytest.mark.parametrize(("choice", "constraint"), [("auto", None), ("required", None), ("auto", ANSWER)])
async def test_a_call_is_read_back_and_held_to_its_schema(name, with_tags, choice, constraint, builder_for):
    model = await Model(name, builder_for, with_tags).start(constraint, tool_choice=choice, **Model.options)
    calls = [("travel", GOOD), ("travel_home", {})][: 1 if name in ("llama3_1", "gptoss") else 2]
    text = await model.writes(*calls, reasoning="Hm.")
    assert model.allows(text), text
    assert model.calls_in(text) == calls
    assert [part for part in model.parse(text) if not isinstance(part, Call)] in ([], [Reasoning("Hm.")])

    wrong = [{"by": "air"}, {"code": "12"}, {"fast": 3}, {"stops": [{"hours": 10, "town": ""}]}, {"zone": 1}]
    for arguments in [*(GOOD | each for each in wrong), {"by": "rail"}]:
        assert not model.allows(await model.writes(("travel", arguments), reasoning="Hm.")), arguments
    unknown = await model.writes(("fly", {}), reasoning="Hm.")
    assert not model.allows(unknown) or model.parse(unknown) == [Text(unknown)]


@for_each_syntax
async def test_text_is_free_under_auto_and_bound_by_a_response_format(name, builder_for):
    opening = "<|channel|>final<|message|>" if name == "gptoss" else ""
    model = await Model(name, builder_for).start(skip_thinking=True)
    assert model.allows(f"{opening}import functools <b> {{[")
    await model.start(ANSWER, skip_thinking=True)
    assert model.allows(opening + '{"name": true}') and not model.allows(f"{opening}It is mild today.")
    assert model.parse(opening + '{"name": true}') == [Text('{"name": true}')]


@pytest.mark.parametrize("with_tags", [True, False], ids=["tokens", "spelled"])
@pytest.mark.parametrize("choice", ["auto", "required"])
async def test_a_thought_may_mention_a_call_or_end_with_one(with_tags, choice, builder_for):
    model = await Model("qwen3", builder_for, with_tags).start(tool_choice=choice, **Model.options)
    call = '<tool_call>{"name": "travel_home", "arguments": {}}</tool_call>'
    for text in (f"<think>Use <tool_call></tool_call> or <tool_call> tags.</think>\n\n{call}", f"<think>Go.{call}"):
        assert model.allows(text) and model.calls_in(text) == [("travel_home", {})]
    assert not model.allows(f"<think>Go.{call.replace('{}', '[]')}")
    assert model.allows("<think>No call.") == (choice == "auto")


@for_each_syntax
async def test_whatever_the_grammar_allows_is_a_call_that_fits(name, builder_for):
    import jsonschema

    model = await Model(name, builder_for).start(tool_choice="required", parallel_tool_calls=False, skip_thinking=True)
    chance = random.Random(name)
    likely = {token for text in [*TAGS, "<|end|>", *"\"'<>/\n"] for token in model.tokenizer.encode(text).ids}
    complete = 0
    for _ in range(25):
        parser = model.parser.deep_copy()
        tokens = []
        while EOS not in tokens and len(tokens) < 300:
            mask = parser.compute_bitmask()
            allowed = [token for token in range(model.lexicon.vocab_size) if mask[token // 8] >> token % 8 & 1]
            tokens.append(chance.choice(chance.choice([allowed, sorted(likely.intersection(allowed)) or allowed])))
            assert parser.consume_token(tokens[-1]), parser.get_error()
        if EOS in tokens:
            text = model.tokenizer.decode(tokens[:-1], skip_special_tokens=False)
            ((called, arguments),) = model.calls_in(text)
            jsonschema.validate(arguments, PARAMETERS if called == "travel" else {"maxProperties": 0})
            complete += 1
    assert complete >= 5


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [(r"^[0-9]+\$", "5$ each", "5 each"), (r"^[0-9]+\$$", "5$", "5$ each"), (r"^[0-9]+\\$", "5\\", "5\\ each")],
)
async def test_an_escaped_dollar_ends_no_pattern_of_a_key(pattern, good, bad, builder_for):
    parameters = {"properties": {"price": {"type": "string", "pattern": pattern}}}
    tools = [{"type": "function", "function": {"name": "pay", "parameters": parameters}}]
    model = await Model("qwen3_coder", builder_for).start(tools=tools, **Model.options)
    assert model.unenforced == ()
    assert model.allows(await model.writes(("pay", {"price": good})))
    assert not model.allows(await model.writes(("pay", {"price": bad})))


class Node(pydantic.BaseModel):
    anything: Any
    children: list["Node"] = []
    counts: dict[str, int]
    kind: Literal["leaf", 3]
    pair: tuple[int, str]
    size: float | str
    when: datetime.datetime


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4_v10", "glm4_7", "lfm2_2_5_v4"])
async def test_what_pydantic_writes_works_key_by_key(name, builder_for):
    tools = [{"type": "function", "function": {"name": "plant", "parameters": Node.model_json_schema()}}]
    model = await Model(name, builder_for).start(tools=tools, **Model.options)
    leaf = {"anything": "x", "counts": {"a": 1}, "kind": "leaf", "pair": [1, "b"], "size": "big"}
    leaf["when"] = "2030-01-02T03:04:05Z"
    tree = dict(sorted((leaf | {"anything": [1], "children": [leaf], "kind": 3, "size": 1.5}).items()))
    text = await model.writes(("plant", tree), reasoning="Hm.")
    assert model.allows(text), text
    assert model.calls_in(text) == [("plant", tree)]
    assert model.unenforced == (("prefixItems",) if name == "gemma4_v10" else ())
    assert not model.allows(await model.writes(("plant", tree | {"when": "today"}), reasoning="Hm."))
