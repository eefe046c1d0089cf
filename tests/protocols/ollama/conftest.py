import ollama
import pytest

from tests.support.backends.scripted import TEMPLATE, ScriptedModel
from tests.support.servers.server import serve_in_thread

# The tags in the comment show that the model thinks and calls tools. The prompt shows what reached the template.
CAPABLE_TEMPLATE = (
    "{# <think> <tool_call> #}{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{% for call in m.tool_calls %}({{ call.id }} {{ call.function.arguments | tojson }})"
    "{% endfor %}{% if m.tool_call_id %}({{ m.tool_call_id }}){% endif %}{% endfor %}"
    + TEMPLATE
    + "{% if enable_thinking %}<think>{% endif %}"
)


@pytest.fixture
def client(server):
    with ollama.Client(server.url) as client:
        yield client


@pytest.fixture(scope="package")
def capable(tmp_path_factory):
    """A server with a context of 256 whose model thinks and calls tools. It has a `script` and an `ollama` client."""
    script = ScriptedModel(tmp_path_factory.mktemp("capable"), template=CAPABLE_TEMPLATE)
    with serve_in_thread(script.config(max_model_len=256)) as server, ollama.Client(server.url) as server.ollama:
        server.script = script
        yield server
