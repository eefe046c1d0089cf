"""Adapters through the server, `run-batch` and the Python API. Every answer is compared with PEFT's."""

import asyncio
import copy
import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import peft
import psutil
import pytest
import torch
import transformers
from scipy.special import log_softmax
from starlette.testclient import TestClient
from tritonclient.utils import InferenceServerException

from headrace import AsyncLLM, InvalidRequestError, LoRARequest, SamplingParams
from headrace.cli.run_batch import _job
from headrace.cli.serve.models import Wishes
from headrace.config import EngineConfig
from headrace.errors import ConfigError, OverloadedError, QuotaError
from headrace.registry import Registry
from headrace.server.app import create_app
from headrace.tenants import Tenant, Terms, current_tenant
from tests.support.backends.adapted import running
from tests.support.models.adapters import write_adapter
from tests.support.models.families import TOKENS
from tests.support.models.tiny_models import DEFAULTS, randomized, reference_logits, tiny_tokenizer
from tests.support.servers.hub import REPO, serve_hub
from tests.support.servers.server import HEADRACE, free_port, serve_command, wait_until
from tests.support.servers.triton import Stream, add_model, real_triton

SETTINGS = {"threads": 1, "quantization": "none", "kv_cache_memory_bytes": 16 << 20, "backend": "cpu"}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
SYSTEM = "When the gate is open the stream is strong, and the stones grind the grain into flour for the whole town."
CHAT = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Why?"}]
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
OPERATOR = {"authorization": "Bearer first"}


def best_logprob(logits):
    return pytest.approx(float(log_softmax(logits[-1]).max()), abs=0.01)


def completion(name, **more):
    return {"model": name, "prompt": TOKENS, "max_tokens": 1, "temperature": 0, "logprobs": 0} | more


def ask(server, path, body, headers=OPERATOR):
    status, reply = server.request("POST", path, body, headers)
    return status, json.loads(reply) if reply.startswith(b"{") else reply.decode()


def first_logprob(server, name):
    status, reply = ask(server, "/v1/completions", completion(name))
    return reply["choices"][0]["logprobs"]["token_logprobs"][0] if status == 200 else status


def load(server, name, path, **more):
    return ask(server, "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path)} | more)


def parents(server):
    return {
        card["id"]: card["parent"]
        for card in json.loads(server.request("GET", "/v1/models", None, OPERATOR)[1])["data"]
    }


@pytest.fixture(scope="module")
def server(adapted, tmp_path_factory):
    """It has three adapters, and places for two."""
    home = tmp_path_factory.mktemp("served")
    (home / "pin").write_text(SYSTEM)
    modules = [f"a={adapted().adapter}", json.dumps({"name": "b", "path": str(adapted(seed=1).adapter)})]
    flags = [
        "--served-model-name",
        "base",
        "--max-loras",
        2,
        "--pin-prompt",
        home / "pin",
        "--api-key",
        "first",
        "other",
    ]
    with serve_command(
        adapted().base, *FLAGS, *flags, "--lora-modules", *modules, f"c={adapted(seed=2).adapter}"
    ) as server:
        server.expected = {name: best_logprob(adapted(seed=seed).logits) for seed, name in enumerate("abc")}
        server.expected["base"] = best_logprob(reference_logits(adapted().model, TOKENS))
        yield server


def test_a_request_names_its_adapter_however_many_share_the_places(server):
    assert parents(server) == {"base": None, "a": "base", "b": "base", "c": "base"}
    names = ["a", "b", "c", "base"] * 8
    with ThreadPoolExecutor(12) as executor:
        answers = list(executor.map(lambda name: first_logprob(server, name), names))
    assert answers == [server.expected[name] for name in names]
    assert first_logprob(server, "") == server.expected["base"]


@pytest.mark.parametrize("field", [{"lora": [{"id": 0, "scale": 1}]}, {"lora_path": "a"}])
def test_another_servers_way_to_name_an_adapter_does_not_get_the_base(server, field):
    status, reply = ask(server, "/v1/completions", completion("base", **field))
    assert (status, reply["error"]["param"]) == (400, *field)


async def test_a_request_that_waits_for_a_place_can_be_aborted_or_give_way(adapted):
    async def add(request_id, params=GREEDY, seed=1, **options):
        lora_request = LoRARequest("any", 1, str(adapted(seed=seed).adapter))
        return await llm.add_request(request_id, "Why?", params, lora_request=lora_request, **options)

    current_tenant.set(Tenant("capped", terms=Terms(max_waiting=2)))
    llm = AsyncLLM(EngineConfig(model=str(adapted().base), enable_lora=True, max_loras=1, **SETTINGS))
    try:
        running = await add("running", SamplingParams(max_tokens=2000, ignore_eos=True), seed=0)
        await running.get()
        psutil.Process(llm.pid).suspend()  # so that the place stays in use
        aborted = await add("aborted")
        late = await add("late")
        await llm.abort("aborted")
        assert (await aborted.get()).outputs[0].finish_reason == "abort"

        kept = await add("kept", priority=-2)
        urgent = await add("urgent", priority=-3)
        with pytest.raises(QuotaError):
            await late.get()
        await llm.abort("running")
        psutil.Process(llm.pid).resume()
        for mailbox in (kept, urgent):
            assert [output async for output in mailbox][-1].outputs[0].finish_reason == "length"
        assert llm.metrics.totals.adapter_loads == 2
    finally:
        llm.shutdown()


async def test_the_wait_for_a_place_is_time_in_the_queue(adapted):
    held_seconds = 0.3
    llm = AsyncLLM(EngineConfig(model=str(adapted().base), enable_lora=True, max_loras=1, **SETTINGS))
    try:
        lora_request = LoRARequest("any", 1, str(adapted().adapter))
        psutil.Process(llm.pid).suspend()  # so that the adapter is not loaded
        mailbox = await llm.add_request("held", "Why?", GREEDY, lora_request=lora_request)
        await asyncio.sleep(held_seconds)
        waiting = llm.metrics.waiting
        psutil.Process(llm.pid).resume()
        times = [output async for output in mailbox][-1].metrics
    finally:
        llm.shutdown()
    assert (waiting, llm.metrics.waiting) == (1, 0)
    assert times.arrival_time + held_seconds <= times.first_scheduled_time <= times.first_token_time
    assert llm.metrics.histograms["request_queue_time_seconds"].sum >= held_seconds


async def test_one_tenant_cannot_fill_the_wait_for_a_place(adapted):
    async def add(request_id, tenant):
        current_tenant.set(tenant)
        return await waited_for.add_request(request_id, {"prompt_token_ids": TOKENS}, GREEDY)

    llm = AsyncLLM(
        EngineConfig(model=str(adapted().base), enable_lora=True, max_loras=1, max_num_queued_reqs=2, **SETTINGS)
    )
    try:
        waited_for = await llm.with_adapter(str(adapted().adapter))
        await llm.with_adapter(str(adapted(seed=1).adapter))
        capped = Tenant("capped", terms=Terms(max_waiting=1))
        tenants = [Tenant("greedy")] * 3 + [capped] * 2
        adding = [add(str(number), tenant) for number, tenant in enumerate(tenants)]
        results = await asyncio.gather(*adding, return_exceptions=True)
    finally:
        llm.shutdown()
    refusals = {number: type(result) for number, result in enumerate(results) if isinstance(result, Exception)}
    assert refusals == {2: OverloadedError, 4: QuotaError}


def test_the_cache_follows_an_adapters_contents_and_no_pin_serves_one(server, adapted, tmp_path):
    def cached(name):
        _, reply = ask(server, "/v1/chat/completions", {"model": name, "messages": CHAT, "max_tokens": 1})
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached("base") > 20
    assert [cached("a"), cached("b")] == [0, 0]
    folder = shutil.copytree(adapted().adapter, tmp_path / "copy")
    assert load(server, "d", folder) == (200, "Success: LoRA adapter 'd' added successfully.")
    assert cached("d") > 20
    assert first_logprob(server, "d") == server.expected["a"]

    shutil.copytree(adapted(seed=3).adapter, folder, dirs_exist_ok=True)
    assert load(server, "d", folder)[0] == 400
    assert load(server, "d", folder, load_inplace=True)[0] == 200
    assert cached("d") == 0
    assert first_logprob(server, "d") == best_logprob(adapted(seed=3).logits)
    assert ask(server, "/v1/unload_lora_adapter", {"lora_name": "d"})[0] == 200
    assert first_logprob(server, "d") == 404


def test_a_request_keeps_an_adapter_that_is_replaced_and_unloaded(server, adapted):
    long = {"max_tokens": 1500, "ignore_eos": True, "logprobs": None}
    expected = ask(server, "/v1/completions", completion("a", **long))[1]["choices"][0]["text"]
    assert load(server, "e", adapted().adapter)[0] == 200
    client = server.client.with_options(api_key="first")
    stream = client.completions.create(model="e", prompt=TOKENS, temperature=0, stream=True, extra_body=long)
    text = next(stream).choices[0].text
    assert load(server, "e", adapted(seed=1).adapter, load_inplace=True)[0] == 200
    assert ask(server, "/v1/unload_lora_adapter", {"lora_name": "e"})[0] == 200
    assert text + "".join(chunk.choices[0].text for chunk in stream) == expected


def test_what_cannot_be_loaded_changes_nothing(server, adapted):
    before = parents(server)
    for name, path, cause in [
        ("a", adapted("gpt2").adapter, "matches no linear layer"),
        ("a", "/no/such/folder/here", "is not a folder"),
        ("new", "", "is not a folder"),
        ("base", adapted().adapter, "is the name of a model"),
        (" ", adapted().adapter, "lora_name must be"),
    ]:
        status, reply = load(server, name, path, load_inplace=True)
        assert status == 400 and cause in reply["error"]["message"]
    assert ask(server, "/v1/unload_lora_adapter", {"lora_name": "base"})[0] == 404
    assert first_logprob(server, str(adapted().adapter)) == 404
    for path in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
        body = {"lora_name": "a", "lora_path": str(adapted(seed=1).adapter), "load_inplace": True}
        assert ask(server, path, body, {"authorization": "Bearer other"})[0] == 403
    assert parents(server) == before
    assert [first_logprob(server, name) for name in "abc"] == [server.expected[name] for name in "abc"]


def test_adapters_survive_the_engine(server, adapted):
    assert load(server, "f", adapted(seed=3).adapter)[0] == 200
    (engine,) = psutil.Process(server.process.pid).children()
    engine.kill()
    wait_until(lambda: not engine.is_running() and first_logprob(server, "base") != 503)
    assert first_logprob(server, "f") == best_logprob(adapted(seed=3).logits)
    assert first_logprob(server, "b") == server.expected["b"]
    assert ask(server, "/v1/unload_lora_adapter", {"lora_name": "f"})[0] == 200


@pytest.mark.parametrize(("replica", "cause"), [("one", "cannot go with replicas"), ("", "--enable-lora")])
def test_a_server_that_cannot_load_one_says_why(replica, cause):
    client = TestClient(create_app(Registry(Wishes(["model"]).models(), replica=replica)))
    reply = client.post("/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": "b"})
    assert reply.status_code == 400 and cause in reply.text


def test_flags_say_which_model_an_adapter_is_for(tmp_path):
    def parents_of(*argv):
        return {model.names[0]: (model.parent, model.slot.config.enable_lora) for model in Wishes(argv).models()}

    expected = {"m": (None, False), "n": (None, True), "a": ("n", True)}
    assert parents_of("m", "n", "--lora-modules", '{"name": "a", "path": "p", "base_model_name": "n"}') == expected
    (tmp_path / "flags.yaml").write_text("models:\n  n:\n    lora-modules: [a=p]\n")
    assert parents_of("m", "n", "--config", str(tmp_path / "flags.yaml")) == expected
    for *argv, cause in [
        ("m", "n", "--lora-modules", "a=p", "base_model_name must say"),
        ("m", "--lora-modules", "a=p", "a=q", "two models have the name"),
        ("m", "--lora-modules", "p", "NAME=PATH"),
        ("--lora-modules", "a=p", "name its MODEL"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            parents_of(*argv)


@pytest.mark.full
def test_sighup_reads_the_adapters_again_and_keeps_those_that_were_loaded(adapted, tmp_path):
    def configure(*modules, **more):
        (tmp_path / "flags.yaml").write_text(json.dumps({"lora-modules": modules} | more))

    folder = shutil.copytree(adapted().adapter, tmp_path / "a")
    configure(f"a={folder}", f"b={adapted().adapter}")
    with serve_command(adapted().base, *FLAGS, "--config", tmp_path / "flags.yaml") as server:
        assert load(server, "loaded", adapted(seed=2).adapter)[0] == 200
        shutil.copytree(adapted(seed=1).adapter, folder, dirs_exist_ok=True)
        configure(f"a={folder}", seed=5)  # so that there is a new engine too
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "b" not in parents(server))
        assert first_logprob(server, "a") == best_logprob(adapted(seed=1).logits)
        assert first_logprob(server, "loaded") == best_logprob(adapted(seed=2).logits)


@pytest.mark.full
@pytest.mark.timeout(600)
def test_replicas_have_the_adapters_of_the_flags_and_take_no_others(adapted):
    with serve_command(adapted().base, *FLAGS, "-dp", 2, "--lora-modules", f"a={adapted().adapter}") as server:
        assert [first_logprob(server, "a") for _ in range(4)] == [best_logprob(adapted().logits)] * 4
        status, reply = load(server, "b", adapted().adapter)
        assert status == 400 and "cannot go with replicas" in reply["error"]["message"]


@pytest.fixture
def repository(adapted, tmp_path):
    add_model(tmp_path / "models", "m", {"model": str(adapted().base), "enable_lora": "true"} | SETTINGS)
    shutil.copytree(adapted(seed=1).adapter, tmp_path / "models/m/1/near")
    (tmp_path / "models/m/1/multi_lora.json").write_text(json.dumps({"a": str(adapted().adapter), "b": "near"}))
    return tmp_path / "models"


def check_triton(address, adapted):
    def first_token(**parameters):
        with Stream(address) as stream:
            sampling = {"temperature": 0, "max_tokens": 1, "logprobs": 0} | parameters
            stream.send("m", text_input=SYSTEM, sampling_parameters=sampling, return_cumulative_logprob=True)
            return stream.next()

    tokens = tiny_tokenizer().encode(SYSTEM)
    for name, seed in (("a", 0), ("b", 1)):
        logits = reference_logits(
            peft.PeftModel.from_pretrained(copy.deepcopy(adapted().model), adapted(seed=seed).adapter), tokens
        )
        assert first_token(lora_name=name)["cumulative_logprob"][0] == best_logprob(logits)
    assert first_token()["cumulative_logprob"][0] == best_logprob(reference_logits(adapted().model, tokens))
    with pytest.raises(InferenceServerException, match="has no adapter 'c'"):
        first_token(lora_name="c")


def test_a_triton_repository_has_its_adapters(repository, adapted):
    port = free_port()
    with serve_command("--model-repository", repository, "--grpc-port", port) as server:
        check_triton(f"127.0.0.1:{port}", adapted)
        assert first_logprob(server, "m/b") == best_logprob(adapted(seed=1).logits)


@pytest.mark.full
def test_the_back_end_inside_triton_has_them_too(repository, adapted, tmp_path):
    with real_triton(repository, tmp_path) as server:
        check_triton(server.grpc_address, adapted)


@pytest.mark.full
def test_a_batch_names_adapters_and_one_comes_from_the_hub(adapted, tmp_path):
    lines = [{"custom_id": name, "method": "POST", "url": "/v1/completions", "body": completion(name)} for name in "ab"]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    files = ["-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl"]
    with serve_hub() as hub:
        hub.add_folder(adapted(seed=1).adapter)
        variables = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        modules = ["--lora-modules", f"a={adapted().adapter}", f"b={REPO}"]
        subprocess.run([*HEADRACE, "run-batch", adapted().base, *FLAGS, *files, *modules], env=variables, check=True)
    replies = [json.loads(line)["response"]["body"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    answers = [reply["choices"][0]["logprobs"]["token_logprobs"][0] for reply in replies]
    assert answers == [best_logprob(adapted(seed=seed).logits) for seed in (0, 1)]


def test_a_batch_goes_on_only_with_the_same_adapters(adapted, tmp_path):
    def job(adapter):
        return _job(SimpleNamespace(digest="lines"), Wishes(["m", "--lora-modules", f"a={adapter}"]).models())

    moved = shutil.copytree(adapted().adapter, tmp_path / "moved")
    assert job(moved) == job(adapted().adapter) != job(adapted(seed=1).adapter)


def test_each_prompt_of_a_call_has_its_own_with_states_and_a_draft_model(adapted):
    cases = [adapted("qwen3_5_moe", seed) for seed in (0, 1)]
    first, second = (LoRARequest("same", 1, case.adapter) for case in cases)
    prompt = {"prompt_token_ids": TOKENS}
    draft = {"model": str(adapted().base)}
    with running(cases[0].base, enable_lora=True, max_loras=1, speculative_config=draft, **SETTINGS) as llm:
        requests = [second, None, first, second]
        outputs = [
            each.outputs[0] for each in llm.generate([prompt] * 4, GREEDY, lora_request=requests, use_tqdm=False)
        ]
        (again,) = llm.generate(prompt, GREEDY, lora_request=first, use_tqdm=False)
        with pytest.raises(InvalidRequestError, match="must be a LoRARequest"):
            llm.generate(prompt, GREEDY, lora_request=5)
    expected = [cases[1].logits, reference_logits(cases[0].model, TOKENS), cases[0].logits, cases[1].logits]
    for output, logits in zip(outputs, expected, strict=True):
        assert output.logprobs[0][output.token_ids[0]].logprob == best_logprob(logits)
    assert again.num_cached_tokens == len(TOKENS) - 1
    assert again.outputs[0].logprobs == outputs[2].logprobs


def test_an_encoder_embeds_long_and_short_inputs_with_an_adapter(tmp_path):
    settings = transformers.AutoConfig.for_model("bert", **DEFAULTS)
    model = randomized(transformers.AutoModel.from_config(settings))
    model.save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    with_adapter = write_adapter(tmp_path / "adapter", model)
    inputs = [TOKENS, TOKENS[:3]]
    with running(tmp_path / "base", enable_lora=True, threads=1, backend="cpu") as llm:
        prompts = [{"prompt_token_ids": tokens} for tokens in inputs]
        vectors = llm.embed_array(prompts, lora_request=LoRARequest("a", 1, tmp_path / "adapter"), use_tqdm=False)
        plain_vectors = llm.embed_array(prompts, use_tqdm=False)
    for tokens, vector, plain in zip(inputs, vectors, plain_vectors, strict=True):
        states = with_adapter(torch.tensor([tokens])).last_hidden_state[0].mean(0).numpy()
        expected = states / np.linalg.norm(states)
        assert np.linalg.norm(vector - expected) < 0.03 < 0.1 < np.linalg.norm(plain - expected)
