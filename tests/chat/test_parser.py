"""A reply becomes the same events wherever it is cut, and nothing that the model wrote vanishes."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace import reply_syntax
from headrace.chat.events import Arguments, Call, Reasoning, Text, parts_of
from headrace.chat.parser import ReplyParser
from headrace.engine.grammars.source import CallRules
from headrace.reply_syntax import CALL_PARSERS, REASONING_PARSERS
from headrace.text.reply_format import ReplyFormat, Thinking
from headrace.text.written_calls import write_calls

TYPED = {"text": {"type": "string"}, "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}}
TOOLS = {"add": {"properties": TYPED | {"a": {"type": "object"}}}, "add_all": {}, "now": {}}


def with_calls(syntax, tags=None):
    return ReplyFormat(tags, rules=CallRules(syntax), tools=TOOLS)


HERMES = with_calls(reply_syntax.HERMES)
QWEN = with_calls(reply_syntax.HERMES, REASONING_PARSERS["qwen3"])
LLAMA = with_calls(reply_syntax.LLAMA)
MISTRAL = with_calls(reply_syntax.MISTRAL)
XML = with_calls(reply_syntax.QWEN_XML)
HARMONY = with_calls(reply_syntax.HARMONY)
BEGUN = ReplyFormat(REASONING_PARSERS["deepseek_r1"], Thinking.BEGUN)
SYNTAXES = list(dict.fromkeys(syntax for syntaxes in CALL_PARSERS.values() for syntax in syntaxes))
SYNTAXES.remove(reply_syntax.HARMONY)

ARGUMENTS = json.dumps({"a": {"b": [1, {}]}, "text": '} \\" </tool_call> 鹭\\'}, ensure_ascii=False)
ADD = f'{{"name": "add", "arguments": {ARGUMENTS}}}'
NOW = '{"name": "now", "parameters": {}}'
BOTH = [("add", ARGUMENTS, True), ("now", "{}", True)]
TAGGED_NOW = f"<tool_call>{NOW}</tool_call>"
NEXT_MESSAGE = "<|end|><|start|>assistant"


def parse(reply_format, pieces):
    """A call comes as its name, its arguments and whether it is complete."""
    parser = ReplyParser(reply_format)
    events = [event for at, piece in enumerate(pieces, 1) for event in parser.push(piece, last=at == len(pieces))]
    return [(part.name, part.arguments, part.complete) if isinstance(part, Call) else part for part in parts_of(events)]


def xml(**values):
    pairs = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=add>\n{pairs}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("reply_format", "text", "parts"),
    [
        (HERMES, f"So.\n<tool_call>\n{ADD}\n</tool_call>\n<tool_call>\n{NOW}\n</tool_call>\n", [Text("So."), *BOTH]),
        (HERMES, f"{TAGGED_NOW} Done.", [BOTH[1], Text("Done.")]),
        (HERMES, f"<tool_call>{ADD}\n</tool_c", BOTH[:1]),
        (HERMES, '<tool_call>{"name": "add", "arguments": {"a": "Os', [("add", '{"a": "Os', False)]),
        (HERMES, '<tool_call>{"name": "add", "arguments": {"a": Os}}</tool_call>', [("add", '{"a": Os}', False)]),
        (LLAMA, f"{ADD}; {NOW}", BOTH),
        (LLAMA, f"<|python_tag|>{NOW}", BOTH[1:]),
        (MISTRAL, f"Well[TOOL_CALLS]add[ARGS]{ARGUMENTS}[TOOL_CALLS]now[CALL_ID]a1[ARGS]{{}}", [Text("Well"), *BOTH]),
        (XML, xml(text="1", maybe="None", n=2.5), [("add", '{"text": "1", "maybe": null, "n": 2.5}', True)]),
        (XML, xml(text=" a\n\n", maybe="1"), [("add", '{"text": " a\\n\\n", "maybe": "1"}', True)]),
        (XML, xml(maybe="Oslo").partition("lo")[0], [("add", '{"maybe": Os', False)]),
        (QWEN, f"<think>\nA <tool_call>?\n</think>\n\n{TAGGED_NOW}", [Reasoning("A <tool_call>?"), BOTH[1]]),
        (QWEN, f"<think>Look it up.{TAGGED_NOW}", [Reasoning("Look it up."), BOTH[1]]),
        (QWEN, f"<think>Look it up.\n{TAGGED_NOW}\n</think>", [Reasoning("Look it up."), BOTH[1]]),
        (QWEN, f"<think>Say {TAGGED_NOW}? No.</think>Hi", [Reasoning(f"Say {TAGGED_NOW}? No."), Text("Hi")]),
        (QWEN, "<think>\n\n</think>\n\nHi </think> ", [Text("Hi </think> ")]),
        (BEGUN, "Hm.\n</think>\n\nHi", [Reasoning("Hm."), Text("Hi")]),
        (BEGUN, "Cut </thi", [Reasoning("Cut </thi")]),
        (ReplyFormat(REASONING_PARSERS["mistral"]), "[THINK]Hm[/THINK]Hi", [Reasoning("Hm"), Text("Hi")]),
        (ReplyFormat(REASONING_PARSERS["gemma4"]), "<|channel>thought\nHm<channel|>Hi", [Reasoning("Hm"), Text("Hi")]),
        (
            HARMONY,
            f"<|channel|>analysis<|message|>Hm{NEXT_MESSAGE}<|channel|>final<|message|>Hi",
            [Reasoning("Hm"), Text("Hi")],
        ),
        (HARMONY, "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}", BOTH[1:]),
        (HARMONY, " to=functions.now<|channel|><|channel|>commentary?<|message|>{}", BOTH[1:]),
        (HARMONY, "<|channel|>commentary to=assistant<|message|>Hi", [Text("Hi")]),
    ],
)
def test_a_reply_splits_into_the_same_parts_whole_and_letter_by_letter(reply_format, text, parts):
    for pieces in ([text], [*text], [*text, ""]):
        assert parse(reply_format, pieces) == parts


@pytest.mark.parametrize(
    ("reply_format", "text"),
    [
        (HERMES, "Write <tool_call> and then a call. <tool_"),
        (HERMES, " <tool_call>{oops}</tool_call>\n"),
        (HERMES, 'So.\n<tool_call>\n{"name": "ad'),
        (HERMES, NOW),
        (LLAMA, ' {"name": "Ada", "parameters": {}}'),
        (LLAMA, "[1, 2]"),
        (MISTRAL, "[TOOL_CALLS] is a token {}"),
        (QWEN, "\n <thin ice> and <think>"),
        (HARMONY, "No header"),
    ],
)
def test_what_only_looks_like_a_marker_or_a_call_stays_text(reply_format, text):
    assert parse(reply_format, [text]) == parse(reply_format, [*text]) == [Text(text)]


@pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.opening)
def test_a_long_string_streams_before_its_call_ends(syntax):
    written = write_calls([{"function": {"name": "add", "arguments": {"text": "first, last"}}}], syntax)
    events = ReplyParser(with_calls(syntax)).push(written.partition(" last")[0])
    assert "".join(event.text for event in events if isinstance(event, Arguments)) == '{"text": "first,'


@st.composite
def fragments_of_a_syntax(draw):
    syntax = draw(st.sampled_from([*SYNTAXES, reply_syntax.HARMONY]))
    call = write_calls([{"function": {"name": "add", "arguments": {"a": {"b": [1]}, "text": "x", "n": 1}}}], syntax)
    head = call[: draw(st.integers(0, len(call)))]
    known = [*syntax.texts, call, head, head, "<think>", "</think>", "<|message|>", "<|end|>", *"{}[]\"'\\,; \n<a1"]
    reply_format = with_calls(syntax, draw(st.sampled_from([None, REASONING_PARSERS["qwen3"]])))
    return reply_format, draw(st.lists(st.sampled_from(known), max_size=8))


@given(fragments_of_a_syntax())
def test_where_any_text_is_cut_makes_no_difference(drawn):
    reply_format, fragments = drawn
    text = "".join(fragments)
    parts = parse(reply_format, [text])
    assert parts == parse(reply_format, [*fragments, ""]) == parse(reply_format, [*text, ""])
    is_plain = not reply_format.think_tags and not reply_format.calls.channels
    if is_plain and all(isinstance(part, Text) for part in parts):
        assert "".join(part.text for part in parts) == text


awkward = st.lists(st.sampled_from([*"{}[]\"'\\,:= \n<1", "鹭", "null"]), max_size=4).map("".join)
nested = st.dictionaries(
    st.sampled_from("xyz"), st.recursive(awkward | st.integers() | st.none(), st.lists), max_size=2
)
arguments = st.fixed_dictionaries({}, optional={"text": awkward, "a": nested, "n": st.booleans() | st.integers()})


@given(st.sampled_from(SYNTAXES), st.lists(arguments, min_size=1, max_size=3), st.integers(1, 40))
def test_any_calls_come_back_as_they_were_written(syntax, given, size):
    text = write_calls([{"function": {"name": "add", "arguments": each}} for each in given], syntax)
    parts = parse(with_calls(syntax), [text[at : at + size] for at in range(0, len(text), size)])
    assert [(name, json.loads(arguments)) for name, arguments, _ in parts] == [("add", each) for each in given]
