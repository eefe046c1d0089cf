import anthropic
import pytest

from tests.support.backends.scripted import ScriptedModel
from tests.support.servers.server import serve_in_thread

TEMPLATE = """\
{% if tools %}<|system|>{{ tools | tojson }}</s>{% endif %}
{%- for message in messages %}
{%- if message.role == 'tool' %}<|user|>Result: {% else %}<|{{ message.role }}|>{% endif %}
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}</s>
{%- endfor %}
{%- if add_generation_prompt %}{{ reasoning_effort }}<|assistant|>
{%- if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""


@pytest.fixture(scope="session")
def _agents_server(tmp_path_factory):
    script = ScriptedModel(tmp_path_factory.mktemp("agents"), template=TEMPLATE)
    with (
        serve_in_thread(script.config()) as server,
        anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, timeout=120) as client,
    ):
        server.script = script
        server.anthropic = client
        yield server


@pytest.fixture
def model(_agents_server, submitted):
    """A server whose model can think and call tools. `prompt()` is the text that last reached its engine."""
    server = _agents_server
    server.script.say("ok")
    server.prompt = lambda: server.llm.get_tokenizer().decode(submitted[-1].prompt, skip_special_tokens=False)
    return server
