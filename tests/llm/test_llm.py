import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import headrace
from headrace import LLM, InvalidRequestError, SamplingParams
from headrace.errors import EngineDeadError
from tests.support.backends.scripted import BACKEND, CHOSEN_LOGPROB
from tests.support.servers.server import ROOT, has_ended, is_idle, wait_until


@pytest.fixture(scope="module")
def llm(_shared_script):
    llm = LLM(_shared_script.folder, backend=BACKEND)
    yield llm
    llm.shutdown()


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=60)


def test_outputs_come_in_the_order_of_the_prompts_each_with_its_own_settings(llm, script):
    script.say(end="ok")
    prompts = ["a", {"prompt_token_ids": [20]}, {"prompt": "c"}]
    outputs = llm.generate(prompts, [SamplingParams(max_tokens=count) for count in (3, 1, 2)])
    assert [(o.prompt, o.outputs[0].text) for o in outputs] == [("a", "okokok"), (None, "ok"), ("c", "okok")]


def test_chat_takes_one_conversation_or_several(llm, script):
    conversation = [{"role": "user", "content": "hi"}]
    (output,) = llm.chat(conversation)
    assert (output.prompt, output.outputs[0].text) == ("<|user|>hi</s><|assistant|>", "ok")
    assert len(llm.chat([conversation] * 3, use_tqdm=False)) == 3


def test_a_chat_without_settings_is_not_cut_short_as_a_completion_is(llm, script):
    script.say(*["ok"] * 40)
    (reply,) = llm.chat([{"role": "user", "content": "hi"}])[0].outputs
    assert (reply.text, reply.finish_reason) == ("ok" * 40, "stop")
    assert llm.generate("hi")[0].outputs[0].text == "ok" * 16


def test_logprobs_are_keyed_by_token(llm, script):
    (output,) = llm.generate("hi", SamplingParams(logprobs=2, prompt_logprobs=0))
    choice = output.outputs[0]
    first = choice.logprobs[0][script.id("ok")]
    assert (first.logprob, first.rank, first.decoded_token) == (CHOSEN_LOGPROB, 1, "ok")
    assert choice.cumulative_logprob == 2 * CHOSEN_LOGPROB
    assert [position and list(position) for position in output.prompt_logprobs] == [None, [script.id("i")]]


def test_one_wrong_request_aborts_its_batch_and_the_next_batch_runs(llm, script):
    script.say_for_ever()
    with pytest.raises(InvalidRequestError, match="stop_token_ids"):
        llm.generate(["a", "b"], [SamplingParams(max_tokens=None), SamplingParams(stop_token_ids=[10**6])])
    assert llm.generate("a", SamplingParams(max_tokens=1))[0].outputs[0].text == "ok"
    wait_until(lambda: is_idle(llm._llm))


def test_settings_must_be_one_or_one_for_each_prompt(llm):
    with pytest.raises(InvalidRequestError, match="2 entries for 3 prompts"):
        llm.generate(["a", "b", "c"], [SamplingParams()] * 2)


async def test_it_works_inside_a_running_event_loop(llm, script):
    assert llm.generate("hi")[0].outputs[0].text == "ok"


def test_threads_may_share_it(llm, script):
    with ThreadPoolExecutor(4) as pool:
        batches = pool.map(lambda prompt: llm.generate(prompt, use_tqdm=False), "abcdefgh")
    assert [output.prompt for (output,) in batches] == list("abcdefgh")


def test_shutdown_fails_running_and_later_calls(script):
    script.say_for_ever()
    llm = LLM(script.folder, backend=BACKEND)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(llm.generate, "hi", SamplingParams(max_tokens=None), use_tqdm=False)
        wait_until(lambda: llm._llm.stats.running)
        llm.shutdown()
    assert isinstance(running.exception(), EngineDeadError)
    assert has_ended(llm._llm._process.pid)
    with pytest.raises(EngineDeadError):
        llm.generate("hi")


def test_dropping_the_object_ends_the_engine(script):
    llm = LLM(script.folder, backend=BACKEND)
    llm.generate("hi")
    pid = llm._llm._process.pid
    del llm
    wait_until(lambda: has_ended(pid))


@pytest.mark.parametrize("ending", ["", "os._exit(0)"])
def test_a_script_needs_no_main_guard_and_leaves_no_engine_however_it_ends(script, ending):
    result = run_python(
        "import os; from headrace import LLM\n"
        f"llm = LLM({str(script.folder)!r}, backend={BACKEND!r})\n"
        "print(llm.generate('hi', use_tqdm=False)[0].outputs[0].text, llm._llm._process.pid, flush=True)\n" + ending
    )
    text, pid = result.stdout.split()
    assert (text, result.stderr, result.returncode) == ("ok", "", 0)
    wait_until(lambda: has_ended(int(pid)))


def test_importing_the_package_loads_none_of_the_front():
    result = run_python("import sys, headrace; print([name for name in sys.modules if name.startswith('headrace.')])")
    assert result.stdout == "[]\n"


def test_every_public_name_can_be_imported():
    assert all(isinstance(getattr(headrace, name), type) for name in headrace.__all__)
