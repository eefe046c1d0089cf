"""An engine that dies or hangs, and a model that lacks some of its tokenizer's ids."""

import re

import openai
import psutil
import pytest

from headrace import AsyncLLM
from headrace.errors import ConfigError
from headrace.process import supervisor, watchdog
from tests.support.backends.scripted import BACKEND, ScriptedModel
from tests.support.models.toy_tokenizers import byte_level
from tests.support.servers.server import is_idle, serve_command, serve_in_thread, wait_until

LONG = {"model": "test", "prompt": "hi", "max_tokens": 8000}
SYSTEM = "Answer as briefly as you can, and never guess."


@pytest.fixture
def model(tmp_path):
    return ScriptedModel(tmp_path)


@pytest.fixture
def quick(monkeypatch):
    """Two seconds of silence are a hang."""
    monkeypatch.setattr(watchdog, "TICK_SECONDS", 0.2)
    monkeypatch.setattr(supervisor, "FIRST_PAUSE_SECONDS", 0.01)


def health(server):
    return server.request("GET", "/health")[0]


def engine_of(server):
    return psutil.Process(server.llm._process.pid)


@pytest.mark.parametrize(("fault", "words"), [("kill", "signal 9"), ("suspend", "no sign of life")])
def test_requests_fail_and_health_says_so_until_another_engine_has_taken_over(model, quick, caplog, fault, words):
    with serve_in_thread(model.config(pin_prompt=[SYSTEM])) as server:

        def ask(text):
            messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]
            reply = server.client.chat.completions.create(model="test", messages=messages, extra_body=constraint)
            return reply.choices[0].message.content, reply.usage.prompt_tokens_details.cached_tokens

        constraint = {"guided_choice": ["yes"]}
        first = ask("a")
        model.say_for_ever()
        stream = server.client.completions.create(stream=True, **LONG)
        next(stream)
        engine = engine_of(server)
        model.load_with(load_error="the disk is away")
        getattr(engine, fault)()
        with pytest.raises(openai.APIError, match=words):
            list(stream)
        assert health(server) == 503
        with pytest.raises(openai.InternalServerError, match=words) as refusal:
            server.client.completions.create(stream=True, **LONG)
        assert (refusal.value.status_code, "retry-after" in refusal.value.response.headers) == (503, True)

        model.load_with()
        wait_until(lambda: health(server) == 200)
        assert ask("a") == first and first[1] > 0
        assert not engine.is_running() and server.llm.metrics.totals.engine_restarts == 1
        wait_until(lambda: is_idle(server.llm))
    assert caplog.text.count(words) == 1


def test_an_engine_that_freezes_while_idle_is_replaced_too(model, quick):
    with serve_in_thread(model.config()) as server:
        assert health(server) == 200
        engine = engine_of(server)
        engine.suspend()
        wait_until(lambda: not engine.is_running())
        wait_until(lambda: health(server) == 200)


def test_engines_are_restarted_though_no_request_comes(model):
    with serve_command(model.folder, "--backend", BACKEND) as server:
        for pause in ("0.5", "1"):
            (engine,) = psutil.Process(server.process.pid).children()
            engine.kill()
            said = ""
            while "running again" not in said:
                said += server.process.stderr.readline()
            assert f"Restarting the engine in {pause} s: the engine's process was ended by signal 9" in said


def test_neither_a_slow_step_nor_slow_loading_is_a_hang(model, quick, caplog):
    with serve_in_thread(model.config()) as server:
        model.load_with(load_seconds=3)
        engine_of(server).kill()
        wait_until(lambda: health(server) == 503)
        wait_until(lambda: health(server) == 200)
        model.say("ok", step_seconds=3)
        assert server.client.completions.create(model="test", prompt="hi", max_tokens=1).choices[0].text == "ok"
    assert "hangs" not in caplog.text


def test_a_step_that_never_ends_is_a_hang(model, quick):
    model.say(step_seconds=1000)
    with serve_in_thread(model.config(step_timeout=0.5)) as server:
        status, reply = server.post("/v1/completions", LONG)
        assert (status, "step_timeout" in reply["error"]["message"]) == (503, True)


def test_the_pause_doubles_while_loading_fails_and_shutdown_ends_the_attempts(model, quick, monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "LONGEST_PAUSE_SECONDS", 0.03)
    before = set(psutil.Process().children())
    with serve_in_thread(model.config()) as server:
        assert health(server) == 200
        model.load_with(load_error="the disk is away")
        engine_of(server).kill()
        wait_until(lambda: caplog.text.count("the disk is away") >= 2)
    assert re.findall(r"engine in (\S+) s", caplog.text)[:3] == ["0.01", "0.02", "0.03"]
    assert set(psutil.Process().children()) == before


def test_a_token_that_the_model_lacks_is_refused_by_name(tmp_path):
    tokenizer, text = byte_level(), "<|added later|>"
    tokenizer.add_tokens([text])
    model, last = ScriptedModel(tmp_path, tokenizer), tokenizer.token_to_id(text)
    model.load_with(vocab_size=last)
    with serve_in_thread(model.config()) as server:
        for fields in ({"prompt": text}, {"prompt": [last]}, {"prompt": "a", "logit_bias": {last: 1}}):
            status, reply = server.post("/v1/completions", fields)
            assert (status, reply["error"]["param"]) == (400, list(fields)[-1])
            assert str(last) in reply["error"]["message"]
        assert server.post("/v1/completions", {"prompt": [last - 1]})[0] == 200
    with pytest.raises(ConfigError, match=f"token {last}"):
        AsyncLLM(model.config(pin_prompt=[text]))
