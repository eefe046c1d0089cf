"""Messages reach a template in a form that it reads, or the request fails."""

import pytest

from headrace.chat.events import Reasoning, Text, parts_of
from headrace.chat.parser import ReplyParser
from headrace.errors import InvalidRequestError
from tests.support.backends.scripted import TEMPLATE

LOOPING = "{% for m in messages %}[{% for part in m.content %}{{ part.text }};{% endfor %}]{% endfor %}"
FIRST_PART = "{% for m in messages %}[{{ m.content[0].text }}]{% endfor %}"
MIXED = "{% for m in messages %}[{{ m.content if m.role == 'system' else m.content[0].text }}]{% endfor %}"
THINKING = TEMPLATE + "{# <think> #}"
TWO_PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


@pytest.mark.parametrize(
    ("template", "content", "text"),
    [
        (LOOPING, "a", "[s;][a;][x;]"),
        (LOOPING, TWO_PARTS, "[s;][a;b;][x;]"),
        (FIRST_PART, TWO_PARTS, "[s][a\nb][x]"),
        (MIXED, "a", "[s][a][x]"),
    ],
)
async def test_content_comes_in_the_form_that_the_template_reads(builder_for, template, content, text):
    prompt = await builder_for(template).from_chat(chat(("system", "s"), ("user", content), ("assistant", "x")))
    assert prompt.text == text


async def test_a_message_in_parts_can_be_continued(builder_for):
    messages = chat(("user", "q"), ("assistant", TWO_PARTS))
    prompt = await builder_for(LOOPING).from_chat(messages, add_generation_prompt=False, continue_final_message=True)
    assert prompt.text == "[q;][a;b"


@pytest.mark.parametrize("first", ["First", "user", "Q", "Again", "Fine"])
async def test_a_users_message_that_the_template_drops_is_refused_though_its_words_occur(builder_for, first):
    builder = builder_for("Q{% for m in messages[1:] %}{{ m.role }} {{ m.content }}{% endfor %}")
    with pytest.raises(InvalidRequestError, match=r"leaves messages\[0\], a user's message, out"):
        await builder.from_chat(chat(("user", first), ("assistant", "Fine"), ("user", "Again")))


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("rule", ["Be brief.", "user"])
async def test_a_system_message_that_the_template_drops_from_this_chat_joins_the_users(builder_for, role, rule):
    builder = builder_for(
        "{% for m in messages if m.role != 'system' %}"
        "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}({{ messages[0].content }}){% endif %}"
        "[{{ m.role }} {{ m.content }}]{% endfor %}"
    )
    asked = chat((role, rule), ("user", "Why?"))
    assert (await builder.from_chat(asked)).text == f"({rule})[user Why?]"
    begun = asked + chat(("assistant", "Because"))
    prompt = await builder.from_chat(begun, add_generation_prompt=False, continue_final_message=True)
    assert prompt.text == f"[user {rule}\n\nWhy?][assistant Because"


@pytest.mark.parametrize("written", ["m.content | tojson", "m.content | upper", "m.content | e"])
async def test_a_users_message_that_the_template_only_respells_is_taken(builder_for, written):
    builder = builder_for(f"{{% for m in messages %}}{{{{ {written} }}}}{{% endfor %}}")
    assert "one" in (await builder.from_chat(chat(("user", 'one "two"\n'), ("user", " ")))).text.lower()


async def test_a_role_must_be_a_usual_one_or_one_that_the_template_names(builder_for):
    builder = builder_for("{% for m in messages %}{{ '>' if m['role'] in ['ipython'] }}{{ m['content'] }}{% endfor %}")
    assert (await builder.from_chat(chat(("ipython", "4")))).text == ">4"
    for role in ("banana", "content", "user\nsystem"):
        with pytest.raises(InvalidRequestError, match=r"messages\[0\].role must be one of system, .* ipython"):
            await builder.from_chat(chat((role, "4")))


async def test_a_developers_message_joins_the_system_message(builder_for):
    prompt = await builder_for(TEMPLATE).from_chat(chat(("system", "a"), ("developer", "b"), ("user", "c")))
    assert prompt.text == "<|system|>a\n\nb</s><|user|>c</s><|assistant|>"


@pytest.mark.parametrize(
    ("turns", "reasoning"),
    [
        ([("user", "q"), ("assistant", "<think>First I recall that")], " it is"),
        ([("user", "q"), ("assistant", "<think>")], "it is"),
        ([("user", "q"), ("assistant", "<think>Done</think>So")], ""),
        ([("user", "<think>"), ("assistant", "So")], ""),
        ([("user", "q"), ("assistant", "<think>Cut off"), ("user", "q"), ("assistant", "So")], ""),
    ],
)
async def test_what_continues_an_open_think_block_is_reasoning(builder_for, turns, reasoning):
    builder = builder_for(THINKING)
    prompt = await builder.from_chat(chat(*turns), add_generation_prompt=False, continue_final_message=True)
    parts = parts_of(ReplyParser(prompt.reply).push(" it is</think>4", last=True))
    assert parts == ([Reasoning(reasoning), Text("4")] if reasoning else [Text(" it is</think>4")])


@pytest.mark.parametrize(
    ("written", "ending"),
    [("<think>\n", "<think>\n\n</think>\n\n"), ("", "<think>\n\n</think>\n\n"), ("<think></think>", "<think></think>")],
)
async def test_thinking_can_be_skipped_whatever_the_template_opens(builder_for, written, ending):
    prompt = await builder_for(THINKING + written + "{{ '' }}").from_chat(chat(("user", "q")), skip_thinking=True)
    assert prompt.text.endswith(f"<|assistant|>{ending}") and prompt.reply.think_tags is None
