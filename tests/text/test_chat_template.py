import pytest

from headrace.checkpoints.text_assets import load_text_assets
from headrace.errors import ConfigError, InvalidRequestError
from headrace.text.chat_template import ChatTemplate
from headrace.text.messages import normalize_messages
from headrace.text.sandbox import Budget

MESSAGES = [
    {"role": "system", "content": "Say <b>é</b> & stop."},
    {"role": "user", "content": " 2+2? "},
    {"role": "assistant", "content": "It is "},
]
TEMPLATES = {
    "the model's": None,
    "trimming": "{{ bos_token }}{% for m in messages %}{{ m.role }} {{ m.content | trim }}{{ eos_token }}{% endfor %}",
    "blocks": """
        {% for m in messages %}
            {% if m.role == 'system' %}{% continue %}{% endif %}
            {% generation %}{{ m.content }}{% endgeneration %}
        {% endfor %}
        {% if tools is none and add_generation_prompt %}{{ mood }}{{ messages | tojson(indent=1) }}{% endif %}
        {{ strftime_now('%%') }}
    """,
}


@pytest.fixture(scope="module")
def reference(real_folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(real_folder)


@pytest.fixture(scope="module")
def assets(real_folder):
    return load_text_assets(real_folder)


def render(source, messages):
    return ChatTemplate(source, {}).render(normalize_messages(messages))


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize(("generation_prompt", "continued"), [(True, False), (False, False), (False, True)])
def test_prompts_are_those_of_transformers(reference, assets, name, generation_prompt, continued):
    source = TEMPLATES[name] or assets.chat_templates["default"]
    options = {"add_generation_prompt": generation_prompt, "continue_final_message": continued}
    expected = reference.apply_chat_template(MESSAGES, chat_template=source, tokenize=False, mood="calm", **options)
    template = ChatTemplate(source, assets.special_tokens)
    assert template.render(normalize_messages(MESSAGES), variables={"mood": "calm"}, **options) == expected


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_text_parts_are_joined_by_newlines(role):
    parts = [{"type": "text", "text": "2+"}, {"type": "text", "text": "2?"}]
    assert render("{{ messages[0].content }}", [{"role": role, "content": parts}]) == "2+\n2?"


def test_empty_fields_do_not_reach_a_template_that_tests_for_their_presence():
    message = {"role": "assistant", "content": None, "tool_calls": [], "refusal": None}
    assert render("{{ 'tool_calls' in messages[0] }}{{ '.' + messages[0].content }}", [message]) == "False."


@pytest.mark.parametrize(("extra", "role"), [("", "system"), ("{% if 0 == 'developer' %}{% endif %}", "developer")])
def test_the_developer_role_is_the_system_role_unless_the_template_knows_it(extra, role):
    assert render("{{ messages[0].role }}" + extra, [{"role": "developer", "content": "x"}]) == role


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception.__globals__.json }}", "unsafe"),
        ("{{ '{0.__class__.__mro__}'.format(messages) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_fails_the_request(source, words):
    with pytest.raises(InvalidRequestError, match=words):
        render(source, MESSAGES)


TEN_THOUSAND_TIMES = "{% for _ in range(10000) %}BODY{% endfor %}"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (TEN_THOUSAND_TIMES.replace("BODY", TEN_THOUSAND_TIMES.replace("BODY", "")), "longer than"),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}", "longer than"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion|longer than"),
        (TEN_THOUSAND_TIMES.replace("BODY", "x" * 100), "1,000 characters"),
        (
            "{% set text %}" + TEN_THOUSAND_TIMES.replace("BODY", "x" * 501).replace("10000", "2") + "{% endset %}",
            "1,000",
        ),
        ("{% set n = namespace(s='x') %}" + TEN_THOUSAND_TIMES.replace("BODY", "{% set n.s = n.s ~ n.s %}"), "1,000"),
        ("{% macro f(s) %}{{ f(s + s) }}{% endmacro %}{{ f([1]) }}", "1,000"),
        ("{{ 'x' * 10 ** 12 }}", "1,000 characters"),
        ("{{ 9 ** (9 ** 9) }}", "4096 bits"),
        ("{{ range(10 ** 9) | list }}", "too big"),
    ],
    ids=lambda value: value[-40:],
)
def test_a_runaway_template_is_stopped(source, words):
    with pytest.raises(InvalidRequestError, match=words):
        ChatTemplate(source, {}).render(MESSAGES, budget=Budget(0.1, 1000))


def test_what_a_message_says_is_never_run():
    text = "{{ 6 * 7 }}{% endfor %}"
    assert render("{{ messages[0].content }}", [{"role": "user", "content": text}]) == text


def test_a_syntax_error_names_its_line():
    with pytest.raises(ConfigError, match="line 2"):
        ChatTemplate("fine\n{% if %}", {}).check()
