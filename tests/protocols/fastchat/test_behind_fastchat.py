"""FastChat's own controller, gateway and prompt builder, with headrace as the worker."""

import openai
import pytest

from headrace.config import EngineConfig
from headrace.protocols.fastchat.conversation import Conversation
from headrace.text.chat_format import ChatFormat
from tests.support.backends.scripted import BACKEND, TEMPLATE
from tests.support.servers.fastchat import listed_models, program, render
from tests.support.servers.server import free_port, serve_command, wait_until

TEMPLATES = {
    "no default system": TEMPLATE,
    "a default system, and braces": (
        "{% if messages[0].role != 'system' %}<{system}>\nBe kind.</s>\n{% endif %}"
        "{% for m in messages %}<{{ '{' + m.role + '}' }}>\n{{ m.content }}</s>\n{% endfor %}<{assistant}>\n{# #}"
    ),
    "the system inside the first turn": (
        "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
        "{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}"
        "{{ m.content }} [/INST]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    ),
}
TURNS = [{"role": role, "content": f"{role} {n}"} for n in range(3) for role in ("user", "assistant")][:-1]
SYSTEM = {"role": "system", "content": "Be {brief}."}


def through_fastchat(source, conversations):
    chat = ChatFormat({"default": source}, {"bos_token": "<s>"}, EngineConfig(model="none"))
    conversation = Conversation.of(chat)
    return chat, list(map(conversation.mend, render(conversation.json(), conversations)))


@pytest.mark.parametrize("name", TEMPLATES)
def test_fastchat_renders_the_prompt_that_the_chat_template_does(name):
    conversations = [TURNS[:1], TURNS, [SYSTEM, *TURNS[:1]], [SYSTEM, *TURNS]]
    chat, prompts = through_fastchat(TEMPLATES[name], conversations)
    assert prompts == list(map(chat.render, conversations))


def test_a_template_that_refuses_a_system_message_gets_it_with_the_first_question():
    source = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + TEMPLATE
    chat, prompts = through_fastchat(source, [TURNS, [SYSTEM, *TURNS]])
    merged = {"role": "user", "content": "Be {brief}.\n\nuser 0"}
    assert prompts == [chat.render(TURNS), chat.render([merged, *TURNS[1:]])]


def test_the_gateway_serves_us_and_we_outlive_the_controllers_restart(script, tmp_path):
    port = free_port()
    address = ["--controller-address", f"http://127.0.0.1:{port}"]
    flags = ["--backend", BACKEND, "--served-model-name", "test", "--api-key", "none", "--open-worker-routes"]
    script.say("Hello", " world", " EN", "D", step_seconds=0.06)
    with (
        serve_command(script.folder, *flags, *address),  # before there is any controller
        program("openai_api_server", tmp_path, *address) as gateway,
    ):
        chat = {"model": "test", "messages": TURNS, "stop": "END", "max_tokens": 9}
        with program("controller", tmp_path, port=port) as controller:
            wait_until(lambda: listed_models(controller) == ["test"])
            reply = gateway.client.chat.completions.create(**chat)
            assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("Hello world ", 4)
            completion = gateway.client.completions.create(model="test", prompt="Hi", max_tokens=1, echo=True)
            assert (completion.choices[0].text, completion.choices[0].finish_reason) == ("HiHello", "length")
            with pytest.raises(openai.BadRequestError, match="maximum context length"):
                gateway.client.completions.create(model="test", prompt="a" * 9000)

        with program("controller", tmp_path, port=port) as controller:
            wait_until(lambda: listed_models(controller) == ["test"])
            chunks = [chunk.choices[0] for chunk in gateway.client.chat.completions.create(**chat, stream=True)]
            assert "".join(chunk.delta.content or "" for chunk in chunks) == "Hello world "
            assert chunks[-1].finish_reason == "stop"
