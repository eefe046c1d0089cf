"""Tensor parallelism through the whole engine, with real processes: on Gloo, and on NCCL where there are GPUs."""

import asyncio
from contextlib import contextmanager, suppress
from functools import partial
from ipaddress import ip_address

import numpy as np
import psutil
import pytest
import torch

from headrace import AsyncEngineArgs, AsyncLLM, SamplingParams
from headrace.errors import ConfigError, EngineDeadError
from tests.support.models.quantized_models import write_awq, write_gptq
from tests.support.models.tiny_models import VOCAB_SIZE, reference_logits, tiny_model, tiny_tokenizer
from tests.support.servers.server import wait_until

# Two key heads for up to four ranks, seven groups in the MLP, and a vocabulary that no size divides.
SHAPE = {"num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 224, "vocab_size": VOCAB_SIZE + 1}
SYSTEM = np.random.default_rng(0).integers(3, VOCAB_SIZE, 75).tolist()
PROMPTS = [[*SYSTEM, 7, 8], [*SYSTEM, 300], [9]]
FULL = pytest.mark.full


def write_plain(folder, model):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@contextmanager
def engine(folder, ranks, device="cpu", **settings):
    """Yields an AsyncLLM and its processes, the engine's first, and checks that none is left afterwards."""
    if device == "cuda" and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    settings = {"backend": "torch", "dtype": "float32", "threads": 1, "kv_cache_memory_bytes": 1 << 24} | settings
    llm = AsyncLLM(AsyncEngineArgs(model=str(folder), device=device, tensor_parallel_size=ranks, **settings))
    leader = psutil.Process(llm._process.pid)
    processes = [leader, *leader.children(recursive=True)]
    try:
        yield llm, processes
    finally:
        llm.shutdown()
        wait_until(lambda: all(map(has_ended, processes)))


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def ranks_of(processes):
    return [process for process in processes if "--multiprocessing-fork" in process.cmdline()]


async def complete(llm, prompt, name, **settings):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 12, "ignore_eos": True} | settings)
    return [output async for output in llm.generate({"prompt_token_ids": prompt}, params, name)][-1].outputs[0]


async def greedy(folder, ranks, device):
    with engine(folder, ranks, device) as (llm, _):
        return await asyncio.gather(*(complete(llm, prompt, str(prompt), logprobs=0) for prompt in PROMPTS))


@pytest.mark.parametrize(
    ("architecture", "config", "write"),
    [
        pytest.param("qwen2", {}, write_plain, id="plain"),
        pytest.param("qwen2", {}, partial(write_gptq, sym=False, desc_act=True), id="gptq desc_act"),
        pytest.param("qwen2", {}, partial(write_gptq, group_size=128), id="gptq split groups", marks=FULL),
        pytest.param("qwen3", {"tie_word_embeddings": True}, write_awq, id="awq tied", marks=FULL),
        pytest.param("llama", {"attention_bias": True, "mlp_bias": True}, write_plain, id="biases", marks=FULL),
    ],
)
async def test_two_and_four_ranks_give_one_rank_s_greedy_tokens(tmp_path, device, architecture, config, write):
    reference = tiny_model(architecture, **SHAPE, **config)
    alone = await greedy(write(tmp_path, reference), 1, device)
    for prompt, output in zip(PROMPTS, alone, strict=True):
        logits = reference_logits(reference, [*prompt, *output.token_ids])[len(prompt) - 1 : -1, :VOCAB_SIZE]
        assert logits.argmax(axis=1).tolist() == list(output.token_ids)

    for ranks in (2, 4):
        for output, expected in zip(await greedy(tmp_path, ranks, device), alone, strict=True):
            assert output.token_ids == expected.token_ids
            assert output.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_plain(tmp_path_factory.mktemp("ranks"), tiny_model("qwen2", **SHAPE))


async def test_when_a_rank_dies_requests_fail_and_no_process_is_left(folder, device, capfd):
    with engine(folder, 2, device) as (llm, processes):
        stuck, victim = ranks_of(processes)
        params = SamplingParams(max_tokens=2000, ignore_eos=True)
        outputs = llm.generate({"prompt_token_ids": SYSTEM}, params, "long")
        await anext(outputs)
        stuck.suspend()  # as in a collective that never returns
        victim.kill()
        with pytest.raises(EngineDeadError):
            async for _ in outputs:
                pass
        wait_until(lambda: all(map(has_ended, processes)))
    assert "rank 1 was ended by signal 9" in capfd.readouterr().err


async def test_idle_ranks_listen_only_on_loopback_and_the_engine_stops_when_one_dies(folder, device):
    with engine(folder, 2, device) as (llm, processes):
        sockets = [each for process in processes for each in process.net_connections() if each.status == "LISTEN"]
        assert sockets and all(ip_address(each.laddr.ip).is_loopback for each in sockets)
        ranks_of(processes)[0].kill()
        wait_until(lambda: all(map(has_ended, processes)))
        with pytest.raises(EngineDeadError):
            await llm.check_health()


async def test_penalties_reach_the_rank_that_samples_and_a_killed_engine_leaves_no_rank(folder, device):
    with engine(folder, 2, device) as (llm, processes):
        settings = {"logit_bias": {50: 20.0}, "max_tokens": 3}
        assert list((await complete(llm, [50], "plain", **settings)).token_ids) == [50] * 3
        assert 50 not in (await complete(llm, [50], "penalised", **settings, repetition_penalty=100.0)).token_ids
        processes[0].kill()
        wait_until(lambda: all(map(has_ended, processes)))


@pytest.mark.parametrize(
    ("ranks", "settings", "message"),
    [(3, {}, "only over 1, 2, 4, 8$"), (2, {"kv_cache_memory_bytes": 10}, "one page of this model takes 16384")],
)
def test_an_error_at_start_reaches_the_caller(folder, ranks, settings, message):
    with pytest.raises(ConfigError, match=message), engine(folder, ranks, **settings):
        pass
