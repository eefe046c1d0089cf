"""The engine's process through a fork, a change of folder and a change of files."""

import subprocess
import sys
from contextlib import suppress

import pytest

from headrace import LLM, EngineDeadError
from headrace.process import supervisor
from headrace.progress import progress_bar
from tests.support.backends.scripted import BACKEND, ScriptedModel
from tests.support.servers.server import ROOT, wait_until

FORKING = """
import asyncio, os, signal, sys
from headrace import LLM, AsyncEngineArgs, AsyncLLM, EngineDeadError, SamplingParams

def load():
    return LLM(sys.argv[1], backend=sys.argv[2])

def say(llm):
    if isinstance(llm, LLM):
        return llm.generate("hi", use_tqdm=False)[0].outputs[0].text
    async def ask():
        return [output async for output in llm.generate("hi", SamplingParams(), "id")][-1].outputs[0].text
    return asyncio.run(ask())

engines = [load(), AsyncLLM(AsyncEngineArgs(model=sys.argv[1], backend=sys.argv[2]))]
if os.fork() == 0:
    signal.alarm(20)
    for llm in engines:
        try:
            say(llm)
        except EngineDeadError as error:
            print("forked" in str(error))
        llm.shutdown()
    print(say(load()))
    sys.exit()
os.wait()
print(*map(say, engines))
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "FIRST_PAUSE_SECONDS", 0.01)
    model = ScriptedModel(tmp_path)
    model.say("ok")
    return model


def answers(llm):
    with suppress(EngineDeadError):
        return llm.generate("hi", use_tqdm=False)[0].outputs[0].text == "ok"
    return False


def kill_engine(llm):
    llm._llm._process.stop()
    assert not answers(llm)


def test_a_forked_child_gets_a_clear_error_or_loads_its_own_and_the_parent_goes_on(model):
    command = [sys.executable, "-c", FORKING, str(model.folder), BACKEND]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert result.stdout.split() == ["True", "True", "ok", "ok", "ok"], result.stderr


def test_a_model_named_by_a_relative_path_restarts_after_a_change_of_folder(model, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.chdir(model.folder.parent)
    llm = LLM(f"./{model.folder.name}", backend=BACKEND)
    monkeypatch.chdir("/")
    kill_engine(llm)
    wait_until(lambda: answers(llm))
    llm.shutdown()


def test_replaced_weights_are_not_loaded_under_the_old_tokenizer(model, caplog):
    weights = model.folder / "model.safetensors"
    weights.write_text("old")
    llm = LLM(model.folder, backend=BACKEND)
    weights.rename(model.folder / "kept")
    weights.write_text("newer")
    kill_engine(llm)
    wait_until(lambda: "model.safetensors has changed since the model was loaded" in caplog.text)
    assert not answers(llm)
    (model.folder / "kept").replace(weights)
    wait_until(lambda: answers(llm))
    llm.shutdown()


def test_the_progress_bar_leaves_the_programs_streams_alone(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # as on a terminal
    monkeypatch.setenv("TERM", "xterm")
    streams = (sys.stdout, sys.stderr)
    with progress_bar("Generating", shown=True):
        assert (sys.stdout, sys.stderr) == streams
