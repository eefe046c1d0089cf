"""Tool calls and reasoning through the openai client. Each format is known from its template alone."""

import json
from contextlib import ExitStack

import openai
import pytest
from tokenizers import AddedToken

from tests.support.backends.scripted import ScriptedModel
from tests.support.models.toy_tokenizers import byte_level
from tests.support.servers.server import serve_in_thread

TEMPLATE = """\
{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}
{% for message in messages %}<|user|>{{ message.tool_call_id }}{{ message.content }}
{%- for call in message.tool_calls %}MARKER{{ call.function.arguments.a + call.function.arguments.b }}{% endfor %}
{% endfor %}<|assistant|>ENDING"""
THINKING = "{% if enable_thinking is false %}<think></think>{% elif begin %}<think>\n{% endif %}"
FORMATS = {  # what the template writes before a call, what it ends with, and the tokenizer's own tokens
    "hermes": ("<tool_call>", THINKING, [AddedToken(tag) for tag in ("<tool_call>", "<think>", "</think>")]),
    "untokenised": ("<tool_call>", THINKING, []),
    "llama": ("<|start_header_id|>ipython", "", [AddedToken("<|python_tag|>", special=True)]),
    "mistral": ("[TOOL_CALLS]", "", [AddedToken("[TOOL_CALLS]", special=True)]),
}
FIRST, SECOND = ({"name": "add", "arguments": {"a": a, "b": 2}} for a in (1, 40))
TWO_CALLS = {
    "hermes": "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in (FIRST, SECOND)),
    "llama": f"<|python_tag|>{json.dumps(FIRST)}; {json.dumps(SECOND)}".replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS] {json.dumps([FIRST, SECOND])}",
}
PARAMETERS = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/term"}, "b": {"$ref": "#/$defs/term"}},
    "required": ["a", "b"],
    "additionalProperties": False,
    "$defs": {"term": {"type": "integer", "minimum": 0, "maximum": 99}},
}
TOOLS = [
    {"type": "function", "function": {"name": "add", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now"}},
]
QUESTION = [{"role": "user", "content": "Sums?"}]
both_modes = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with ExitStack() as stack:
        servers = {}
        for name, (marker, ending, tokens) in FORMATS.items():
            tokenizer = byte_level()
            tokenizer.add_tokens(tokens)
            template = TEMPLATE.replace("MARKER", marker).replace("ENDING", ending)
            script = ScriptedModel(tmp_path_factory.mktemp(name), tokenizer, template)
            servers[name] = stack.enter_context(serve_in_thread(script.config()))
            servers[name].script = script
        yield servers


def ask(server, said, stream, messages=QUESTION, **options):
    """The choice, which for a stream the client's own helper puts together."""
    server.script.spell_out(said)
    options |= {"model": "test", "messages": messages}
    if not stream:
        return server.client.chat.completions.create(**options).choices[0]
    with server.client.chat.completions.stream(**options) as events:
        return events.until_done().current_completion_snapshot.choices[0]


def calls_of(choice):
    functions = (call.function for call in choice.message.tool_calls)
    return [{"name": function.name, "arguments": json.loads(function.arguments)} for function in functions]


@both_modes
@pytest.mark.parametrize("name", TWO_CALLS)
def test_two_calls_make_a_round_trip(servers, name, stream):
    server = servers[name]
    choice = ask(server, TWO_CALLS[name], stream, tools=TOOLS)
    assert (calls_of(choice), choice.finish_reason) == ([FIRST, SECOND], "tool_calls")
    assert not choice.message.content
    first, second = (call.id for call in choice.message.tool_calls)
    assert first != second and (len(first) == 9 and first.isalnum() if name == "mistral" else "-tool-" in first)

    results = [{"role": "tool", "tool_call_id": each, "content": "=sum"} for each in (first, second)]
    messages = [*QUESTION, choice.message.model_dump(), *results]
    choice = ask(server, "3 and 42", stream, messages, tools=TOOLS)
    assert (choice.message.content, choice.finish_reason) == ("3 and 42", "stop") and not choice.message.tool_calls
    _, tokens = server.post("/tokenize", {"messages": messages, "tools": TOOLS})
    prompt, marker = server.post("/detokenize", tokens)[1]["prompt"], FORMATS[name][0]
    assert prompt.startswith("add;now;") and f"{marker}3{marker}42" in prompt and f"{second}=sum" in prompt


@both_modes
def test_a_call_cut_off_by_max_tokens_ends_with_length(servers, stream):
    choice = ask(servers["hermes"], TWO_CALLS["hermes"], stream, tools=TOOLS, max_tokens=36)
    assert choice.finish_reason == "length" and choice.message.tool_calls[0].function.arguments == '{"a":'


@both_modes
def test_without_parallel_calls_only_the_first_is_kept(servers, stream):
    choice = ask(servers["hermes"], TWO_CALLS["hermes"], stream, tools=TOOLS, parallel_tool_calls=False)
    assert calls_of(choice) == [FIRST]


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_calls_are_plain_text_unless_tools_may_be_used(servers, options):
    assert ask(servers["hermes"], TWO_CALLS["hermes"], False, **options).message.content == TWO_CALLS["hermes"]


@both_modes
@pytest.mark.parametrize("name", TWO_CALLS)
def test_a_required_or_named_call_is_made_whatever_the_model_would_say(servers, name, stream):
    choice = ask(servers[name], "No.", stream, tools=TOOLS[1:], tool_choice="required", parallel_tool_calls=False)
    assert (calls_of(choice), choice.finish_reason) == ([{"name": "now", "arguments": {}}], "tool_calls")
    choice = ask(servers[name], TWO_CALLS[name], stream, tools=TOOLS, tool_choice="required")
    assert calls_of(choice) == [FIRST, SECOND]
    choice = ask(
        servers[name], "No.", stream, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "add"}}
    )
    assert (calls_of(choice), choice.finish_reason) == ([{"name": "add", "arguments": {"a": 0, "b": 0}}], "stop")


@both_modes
@pytest.mark.parametrize(("said", "variables"), [("<think>\nHm.\n</think>\n\nHi", {}), ("Hm.</think>Hi", {"begin": 1})])
def test_reasoning_goes_under_both_of_its_names(servers, said, variables, stream):
    message = ask(servers["hermes"], said, stream, extra_body={"chat_template_kwargs": variables}).message
    assert (message.reasoning, message.reasoning_content, message.content) == ("Hm.", "Hm.", "Hi")


def test_reasoning_can_be_left_out_or_switched_off(servers):
    said = "<think>Hm.</think>Hi"
    message = ask(servers["hermes"], said, False, extra_body={"include_reasoning": False}).message
    assert message.content == "Hi" and not hasattr(message, "reasoning")
    assert ask(servers["hermes"], said, False, reasoning_effort="none").message.content == said


@pytest.mark.parametrize("name", ["hermes", "untokenised"])
@pytest.mark.parametrize(
    ("opening", "variables", "reasoning", "content"),
    [("<think>", {"enable_thinking": True}, "Hm.", "b"), ("", {"begin": 1}, "Hm.", "b"), ("<think>", {}, None, "a")],
)
def test_a_constraint_waits_for_reasoning_that_was_asked_for(servers, name, opening, variables, reasoning, content):
    fields = {"chat_template_kwargs": variables, "guided_choice": ["a", "b"]}
    message = ask(servers[name], f"{opening}Hm.</think>\n\nb", False, extra_body=fields).message
    assert (getattr(message, "reasoning", None), message.content) == (reasoning, content)


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"tools": [{"function": {"name": "f", "parameters": {"type": "set"}, "strict": True}}]}, "tools"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": "{}"}}]}]}, "mess"),
    ],
)
def test_a_wrong_tool_or_call_is_named(servers, options, param):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(servers["hermes"], "", False, **{"tools": TOOLS} | options)
    assert caught.value.param.startswith(param)


def test_a_real_model_makes_a_round_trip(real_server):
    create = real_server.client.chat.completions.create
    messages = [{"role": "user", "content": "Add 17 and 25."}]
    choice = create(
        model="test",
        messages=messages,
        tools=TOOLS[:1],
        tool_choice="required",
        parallel_tool_calls=False,
        temperature=0,
    ).choices[0]
    assert calls_of(choice) == [{"name": "add", "arguments": {"a": 17, "b": 25}}]
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "17 + 25 = 42"}
    messages += [choice.message, result]
    reply = create(model="test", messages=messages, tools=TOOLS[:1], tool_choice="none", temperature=0, max_tokens=60)
    assert "42" in reply.choices[0].message.content
