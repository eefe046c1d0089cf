import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.text.reply_format import CALL_FORMATS, THINK_TAGS, ReplyFormat, Thinking
from headrace.text.reply_parser import ReplyParser

NAMES = frozenset({"add", "now"})
HERMES, LLAMA, MISTRAL = (ReplyFormat(calls=form, tool_names=NAMES) for form in CALL_FORMATS.values())
QWEN = ReplyFormat(THINK_TAGS["qwen3"], calls=CALL_FORMATS["hermes"], tool_names=NAMES)
BEGUN = ReplyFormat(THINK_TAGS["deepseek_r1"], Thinking.BEGUN)

ARGUMENTS = json.dumps({"a": {"b": [1, {}]}, "text": '} \\" </tool_call> 鹭\\'}, ensure_ascii=False)
ADD = f'{{"name": "add", "arguments": {ARGUMENTS}}}'
NOW = '{"name":"now","parameters":{}}'
BOTH = [("add", ARGUMENTS), ("now", "{}")]


def parse(reply_format, pieces):
    parser, reasoning, content, calls = ReplyParser(reply_format), "", "", []
    for position, piece in enumerate(pieces, 1):
        news = parser.push(piece, last=position == len(pieces))
        reasoning, content = reasoning + news.reasoning, content + news.content
        for call in news.calls:
            assert bool(call.id) == bool(call.name) == (call.index == len(calls))
            calls += [(call.name, "")] if call.name else []
            calls[call.index] = calls[call.index][0], calls[call.index][1] + call.arguments
    return reasoning, content, calls, parser.called


@pytest.mark.parametrize(
    ("reply_format", "text", "reasoning", "content", "calls"),
    [
        (HERMES, f"So.\n<tool_call>\n{ADD}\n</tool_call>\n<tool_call>\n{NOW}\n</tool_call>\n", "", "So.", BOTH),
        (HERMES, f"<tool_call>[{ADD}, {NOW}]</tool_call> Done.", "", "Done.", BOTH),
        (HERMES, f"<tool_call>{ADD}", "", "", BOTH[:1]),
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "add"}</tool_call>', "", "", [("add", '{"a": 1}')]),
        (HERMES, '<tool_call>{"name": "now"}</tool_call>', "", "", [("now", "{}")]),
        (HERMES, '<tool_call>{"name": "now", "arguments": "{}"}</tool_call>', "", "", [("now", "{}")]),
        (LLAMA, f"{ADD}; {NOW}", "", "", BOTH),
        (LLAMA, f"<|python_tag|>{NOW}", "", "", BOTH[1:]),
        (MISTRAL, f'[TOOL_CALLS] [{ADD[:-1]}, "id": "abcdefghi"}}, {NOW}]', "", "", BOTH),
        (MISTRAL, f"Well[TOOL_CALLS]add[ARGS]{ARGUMENTS}[TOOL_CALLS]now{{}}", "", "Well", BOTH),
        (QWEN, f"<think>\nA <tool_call>?\n</think>\n\n<tool_call>{NOW}</tool_call>", "A <tool_call>?", "", BOTH[1:]),
        (QWEN, "<think>\n\n</think>\n\nHi </think> ", "", "Hi </think> ", []),
        (BEGUN, "Hm.\n</think>\n\nHi", "Hm.", "Hi", []),
        (BEGUN, "Cut </thi", "Cut </thi", "", []),
        (ReplyFormat(THINK_TAGS["mistral"]), "[THINK]Hm[/THINK]Hi", "Hm", "Hi", []),
    ],
)
def test_a_reply_splits_into_the_same_parts_whole_and_letter_by_letter(reply_format, text, reasoning, content, calls):
    for pieces in ([text], [*text], [*text, ""]):
        assert parse(reply_format, pieces) == (reasoning, content, calls, bool(calls))


@pytest.mark.parametrize(
    ("reply_format", "text"),
    [
        (HERMES, "Write <tool_call> and then a call. <tool_"),
        (HERMES, " <tool_call>{oops}</tool_call>\n"),
        (HERMES, '<tool_call>{"name": 5}'),
        (HERMES, r'<tool_call>{"name": "\ud800"}'),
        (HERMES, NOW),
        (LLAMA, '{"name": "Ada", "parameters": {}}'),
        (LLAMA, "[1, 2]"),
        (MISTRAL, "[TOOL_CALLS] is a token {}"),
        (QWEN, "\n <thin ice> and <think>"),
    ],
)
def test_what_only_looks_like_a_marker_or_a_call_stays_in_the_content(reply_format, text):
    assert parse(reply_format, [text]) == parse(reply_format, [*text]) == ("", text, [], False)


def test_arguments_stream_before_their_call_ends_and_a_cut_call_is_not_complete():
    parser = ReplyParser(HERMES)
    assert parser.push('<tool_call>{"name": "add", "arguments": {"a": 1').calls[0].arguments == '{"a": 1'
    assert not parser.push("", last=True).content and not parser.called


FRAGMENTS = [*QWEN.markers, *MISTRAL.markers, *LLAMA.markers, ADD, NOW, ADD[:31], "add", *'{}[]"\\,; \n<']


@given(st.sampled_from([QWEN, LLAMA, MISTRAL, BEGUN]), st.lists(st.sampled_from(FRAGMENTS), max_size=10))
def test_where_any_text_is_cut_makes_no_difference(reply_format, fragments):
    text = "".join(fragments)
    assert parse(reply_format, [text]) == parse(reply_format, [*fragments, ""]) == parse(reply_format, [*text, ""])


awkward = st.lists(st.sampled_from([*FRAGMENTS, "鹭", "\0"]), max_size=3).map("".join)
arguments = st.dictionaries(awkward, st.recursive(awkward | st.integers(), st.lists, max_leaves=3), max_size=2)
WRITERS = [  # each format's way to write calls, from their JSON objects
    (QWEN, lambda calls: "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)),
    (LLAMA, lambda calls: "; ".join(json.dumps(call, ensure_ascii=False) for call in calls)),
    (MISTRAL, lambda calls: f"[TOOL_CALLS] {json.dumps(calls, indent=1)}"),
    (MISTRAL, lambda calls: "".join(f"[TOOL_CALLS]{c['name']}[ARGS]{json.dumps(c['arguments'])}" for c in calls)),
]


@pytest.mark.parametrize(("reply_format", "write"), WRITERS)
@given(st.lists(st.tuples(st.sampled_from(sorted(NAMES)), arguments), min_size=1, max_size=3), st.integers(1, 40))
def test_any_calls_come_back_as_they_were_written(reply_format, write, calls, size):
    text = write([{"name": name, "arguments": given} for name, given in calls])
    _, content, parsed, called = parse(reply_format, [text[at : at + size] for at in range(0, len(text), size)])
    assert (content, [(name, json.loads(given)) for name, given in parsed], called) == ("", calls, True)


@given(st.sampled_from([HERMES, LLAMA, MISTRAL]), st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3)))
def test_a_reply_without_a_call_loses_nothing(reply_format, pieces):
    _, content, calls, _ = parse(reply_format, [*pieces, ""])
    assert calls or content == "".join(pieces)
