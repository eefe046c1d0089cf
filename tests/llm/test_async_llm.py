import asyncio
import gc
import threading

import psutil
import pytest

from headrace import AsyncEngineArgs, AsyncLLM, InvalidRequestError, RequestOutputKind, SamplingParams
from headrace.backends.interface import NO_TOKEN
from headrace.errors import CheckpointError, ConfigError, EngineDeadError, GenerationError
from headrace.text.encoder import Encoder
from tests.support.backends.scripted import BACKEND, CONTEXT
from tests.support.models.toy_tokenizers import EOS
from tests.support.servers.server import PATIENCE_SECONDS, is_idle

ENDLESS = SamplingParams(max_tokens=None, output_kind=RequestOutputKind.DELTA)


@pytest.fixture(scope="module")
def llm(_shared_script):
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model=str(_shared_script.folder), backend=BACKEND))
    yield llm
    llm.shutdown()


async def until(condition):
    async def poll():
        while not condition():
            await asyncio.sleep(0.005)

    await asyncio.wait_for(poll(), PATIENCE_SECONDS)


def children():
    return {child.pid for child in psutil.Process().children()}


async def test_outputs_are_cumulative_by_default(llm, script):
    script.say("Hello", " world", step_seconds=0.01)
    outputs = [output async for output in llm.generate("hi", SamplingParams(), "a")]
    assert all("Hello world".startswith(output.outputs[0].text) for output in outputs)
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    last = outputs[-1]
    assert (last.request_id, last.prompt, last.prompt_token_ids) == ("a", "hi", script.tokenizer.encode("hi").ids)
    assert last.outputs[0].text == "Hello world"
    assert last.outputs[0].token_ids == [script.id("Hello"), script.id(" world"), EOS]


async def test_a_slow_readers_output_merges_and_holds_nobody_up(llm, script):
    script.say(end="ok")
    params = SamplingParams(max_tokens=200, output_kind=RequestOutputKind.DELTA)
    slow = await llm.add_request("slow", "hi", params)
    assert "".join([output.outputs[0].text async for output in llm.generate("hi", params, "quick")]) == "ok" * 200
    await until(lambda: is_idle(llm))
    output = await slow.get()
    assert (output.outputs[0].text, output.finished) == ("ok" * 200, True)


async def test_without_detokenizing_ids_still_stream(llm, script):
    script.say_for_ever()
    params = SamplingParams(max_tokens=None, detokenize=False)
    with await llm.add_request("a", {"prompt_token_ids": [20]}, params) as mailbox:
        output = await mailbox.get()
    assert (output.finished, output.outputs[0].text, output.outputs[0].token_ids[0]) == (False, "", script.id("ok"))


async def test_abort_gives_a_last_output_and_frees_the_id(llm, script):
    script.say_for_ever()
    mailbox = await llm.add_request("a", "hi", ENDLESS)
    await mailbox.get()
    with pytest.raises(InvalidRequestError, match="already running"):
        await llm.add_request("a", "hi", ENDLESS)
    await llm.abort(["a", "unknown"])
    again = await llm.add_request("a", "hi", SamplingParams(max_tokens=3, output_kind=RequestOutputKind.FINAL_ONLY))
    last = await mailbox.get()
    assert (last.finished, last.outputs[0].finish_reason) == (True, "abort")
    assert (await again.get()).outputs[0].text == "okokok"
    await until(lambda: is_idle(llm))


async def test_cancelling_the_reader_aborts_the_request(llm, script):
    script.say_for_ever()

    async def read():
        async for _ in llm.generate("hi", ENDLESS, "a"):
            pass

    task = asyncio.create_task(read())
    await until(lambda: llm.stats.running)
    task.cancel()
    await until(lambda: is_idle(llm))


async def test_a_stop_string_ends_the_work_in_the_engine(llm, script):
    script.say_for_ever()
    async for output in llm.generate("hi", SamplingParams(n=2, max_tokens=None, stop="kok"), "a"):
        last = output
    assert [(choice.text, choice.stop_reason) for choice in last.outputs] == [("o", "kok")] * 2
    await until(lambda: is_idle(llm))


async def test_every_table_is_empty_after_a_burst_that_overflows_the_socket(llm, script):
    params = SamplingParams(max_tokens=1)
    prompts = [{"prompt_token_ids": [10 + i % 250, 10 + i // 250, *[260] * 300]} for i in range(1500)]
    mailboxes = [await llm.add_request(str(i), prompt, params) for i, prompt in enumerate(prompts)]
    await llm.abort(str(i) for i in range(0, 1500, 3))
    reasons = [(await mailbox.get()).outputs[0].finish_reason for mailbox in mailboxes]
    assert reasons == ["abort", "length", "length"] * 500
    await until(lambda: is_idle(llm))


async def test_a_failure_in_the_engine_fails_that_request_alone(llm, script):
    script.say("ok", "ok", NO_TOKEN)
    failing = await llm.add_request("a", "hi", SamplingParams(n=2, output_kind=RequestOutputKind.FINAL_ONLY))
    short = await llm.add_request("b", "hi", SamplingParams(max_tokens=2, output_kind=RequestOutputKind.FINAL_ONLY))
    with pytest.raises(GenerationError):
        await failing.get()
    assert (await short.get()).outputs[0].text == "okok"
    await until(lambda: is_idle(llm))


async def test_other_requests_run_while_a_large_prompt_is_tokenised(llm, script, monkeypatch):
    encode, others_done = Encoder.encode, threading.Event()

    def held_encode(self, text, *options):
        assert len(text) < CONTEXT or others_done.wait(PATIENCE_SECONDS)
        return encode(self, text, *options)

    monkeypatch.setattr(Encoder, "encode", held_encode)
    large = asyncio.create_task(llm.add_request("large", "x" * 50_000, SamplingParams()))
    assert [output async for output in llm.generate("hi", SamplingParams(), "small")][-1].outputs[0].text == "ok"
    others_done.set()
    with pytest.raises(InvalidRequestError, match="50000 tokens"):
        await large


@pytest.mark.parametrize("prompt", [None, 5, [1], {}, {"prompt": 5}, {"prompt": "a", "multi_modal_data": {}}])
async def test_a_prompt_of_another_form_is_refused(llm, prompt):
    with pytest.raises(InvalidRequestError, match="prompt"):
        await llm.add_request("a", prompt, SamplingParams())


async def test_when_the_engine_dies_running_and_later_requests_fail(script):
    script.say_for_ever()
    llm = AsyncLLM(script.config())
    mailbox = await llm.add_request(
        "a", "hi", SamplingParams(max_tokens=None, output_kind=RequestOutputKind.FINAL_ONLY)
    )
    psutil.Process(llm._process.pid).kill()
    for call in (mailbox.get, llm.check_health, lambda: llm.add_request("b", "hi", ENDLESS)):
        with pytest.raises(EngineDeadError, match="signal 9"):
            await call()
    llm.shutdown()


async def test_a_fault_in_one_requests_delivery_fails_that_request_alone(llm, script):
    script.say(end="ok")
    params = SamplingParams(max_tokens=5, output_kind=RequestOutputKind.FINAL_ONLY)
    failing, sound = [await llm.add_request(name, "hi", params) for name in "ab"]
    failing.choices[0].add = lambda update: 1 / 0
    with pytest.raises(ZeroDivisionError):
        await failing.get()
    assert (await sound.get()).outputs[0].text == "ok" * 5
    await until(lambda: is_idle(llm))


def test_dropping_the_object_ends_the_engine(script):
    before = children()
    llm = AsyncLLM(script.config())
    assert children() > before
    del llm
    gc.collect()
    assert children() == before


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"model": "/no/such/folder"}, CheckpointError, "/no/such/folder"),
        ({"max_model_len": CONTEXT + 1}, ConfigError, str(CONTEXT)),
        ({"enable_prefix_caching": "no"}, ConfigError, "enable_prefix_caching"),
    ],
)
def test_a_failed_start_says_why_and_leaves_no_process(script, settings, error, words):
    before = children()
    with pytest.raises(error, match=words):
        AsyncLLM(AsyncEngineArgs(**{"model": str(script.folder), "backend": BACKEND} | settings))
    assert children() == before
