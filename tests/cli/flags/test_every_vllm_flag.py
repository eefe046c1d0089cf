"""Against the names of vLLM's real flags."""

import argparse
import json
import logging
import os
import re

import pytest

from headrace import LLM
from headrace.cli import serve
from headrace.cli.flags.model import read_config
from headrace.cli.flags.names import FlagNames
from headrace.cli.flags.spelling import plain_words
from headrace.cli.main import parse_arguments
from headrace.config import EngineConfig
from headrace.errors import ConfigError
from headrace.protocols.triton.repository import read_engine_args
from headrace.settings.engine_args import engine_config
from headrace.settings.foreign import plain_name
from headrace.settings.vllm_settings import VLLM_SETTINGS
from tests.support.backends.scripted import BACKEND, ScriptedModel
from tests.support.vllm.flags import real_flags, shortenings

VALUES = {"0": [], "1": ["7"], "?": ["7"], "+": ["7", "8"]}
NARGS = {"0": [0], "1": [None], "?": ["?", 0], "+": ["+"]}  # a switch may be followed by true or false


SERVE = real_flags("serve")


@pytest.fixture(autouse=True)
def _no_vllm_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("VLLM_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def parser():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    serve.add_arguments(parser)
    return parser


def config(line):
    return read_config(parse_arguments(["serve", "m", *line.split()]))


def test_every_flag_is_known_with_its_number_of_values(parser):
    names = FlagNames(parser)
    assert len(SERVE) > 400
    for flag in SERVE:
        for name in flag.names:
            nargs = parser._option_string_actions[names.full_name(name)].nargs
            assert nargs in NARGS[flag.count], name


def test_every_flag_that_is_not_honoured_is_noted_or_refused_by_name(parser, caplog):
    names = FlagNames(parser)
    outcomes = []
    for flag in SERVE:
        name = flag.names[0]
        setting = VLLM_SETTINGS.get(plain_name(name))
        if not setting or name in ("--served-model-name", "--data-parallel-size", "--device-ids"):
            continue
        values = [] if "logprobs-during" in name else VALUES[flag.count]
        args = parser.parse_args(plain_words(["m", flag.names[-1], *values], names))
        caplog.clear()
        if setting.refusal:
            with pytest.raises(ConfigError, match=f"^{name} is not supported: "):
                read_config(args)
        else:
            assert read_config(args) == EngineConfig(model="m")
            assert (name in caplog.text) == setting.is_noted
        outcomes.append(bool(setting.refusal))
    assert outcomes.count(True) >= 60 and outcomes.count(False) >= 288


@pytest.mark.parametrize("releases", [["0.35"], ["0.35", "0.36"]])
def test_every_shortening_that_vllm_takes_means_the_same(parser, releases):
    names = FlagNames(parser)
    found = shortenings([flag for flag in SERVE if flag.since in releases])
    assert len(found) > 3000
    wrong = {short for short, name in found.items() if names.full_name(short) != name}
    whole_names = {flag.names[0] for flag in SERVE}  # in another release
    assert wrong <= whole_names | {"--encoder"}  # ours, and not short for --encoder-cache-size, which is ignored


def test_shortenings_work_in_every_spelling(capsys):
    line = "--tensor-parallel=2 --max_model 1k --trust-remote --no-enable-prefix-c --override-gen.top_k 5 --swap 4"
    assert config(line) == EngineConfig(
        model="m",
        tensor_parallel_size=2,
        max_model_len=1000,
        enable_prefix_caching=False,
        override_generation_config={"top_k": 5},
    )
    with pytest.raises(ConfigError, match="--middleware is not supported"):
        config("--middle auth.Check")
    with pytest.raises(SystemExit):
        config("--ssl-c a")
    assert "ambiguous option: --ssl-c could match --ssl-ca-certs, " in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        "--uds /run/a.sock",
        "--headless",
        "--masked-token-ids 1 2",
        "--watermark-config.key 1",
        "--tokenizer-revision v2",
        "--enable-ssl-refresh",
        "--h11-max-header-count 10",
        "--structured-outputs-config.enable_in_reasoning true --structured-outputs-config.backend auto",
        "--exclude-tools-when-tool-choice-none",
        "--device-ids GPU-secret",
    ],
)
def test_what_changes_answers_or_security_stops_the_start(flags):
    with pytest.raises(ConfigError, match=f"^{re.match(r'[a-z0-9-]+', flags)[0]} is not supported") as caught:
        config(flags)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "flags",
    [
        "--hf-overrides {} --tool-parser-plugin= --worker-cls auto --no-headless --hf-token --config-format hf",
        "--no-hf-token --hf-token true",
        "--load-format runai_streamer --kv-cache-dtype bfloat16 --h11-max-header-count 256 --tokenizer-revision main",
        "--structured-outputs-config.backend xgrammar --structured-outputs-config.disable_additional_properties true",
        "--max-cpu-loras 64 --disable-lora --cpu-offload-gb 4 --enable-chunked-prefill False --enable-log-stats",
        "--quantization None --max-model-len None --reasoning-parser= --rope-scaling None --enforce-eager=true",
        "-O 2 -O.level=3 -ac.backend FLASH_ATTN -cc.custom_ops+ a,b -dpl 1 -pp 2 -ep --cudagraph-capture-sizes 1 2 4",
    ],
)
def test_a_default_or_harmless_value_changes_nothing(flags):
    assert config(flags) == EngineConfig(model="m")


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--scheduling-policy fcfs", {"scheduling_policy": "fcfs"}),
        ("--load-format dummy", {"load_format": "dummy"}),
        ("--disable-prefix-caching", {"enable_prefix_caching": False}),
        ("--device-memory-utilization 0.5", {"gpu_memory_utilization": 0.5}),
        ("--device-ids 2,3", {"device": "cuda:2,3"}),
        ("--device-ids [3,1]", {"device": "cuda:3,1"}),
        ("--hf-token hf_secret", {"hf_token": "hf_secret"}),
        ("--max-logprobs -1", {"max_logprobs": 1024}),
        ("--structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        ("--revision v2 --tokenizer-revision v2", {"revision": "v2"}),
        (
            "--default-chat-template-kwargs.a.b 1 --default-chat-template-kwargs.a.c+ x,y",
            {"default_chat_template_kwargs": {"a": {"b": 1, "c": ["x", "y"]}}},
        ),
    ],
)
def test_other_ways_to_give_a_setting_are_honoured(flags, settings):
    assert config(flags) == EngineConfig(model="m", **settings)


def test_keywords_follow_the_same_table(tmp_path, caplog):
    ScriptedModel(tmp_path)
    keywords = {"served_model_name": "x", "profiler_config": object(), "max_num_seqs": 4.0, "download_dir": tmp_path}
    LLM(tmp_path, backend=BACKEND, offload_params=set(), worker_cls="auto", **keywords).shutdown()
    assert "profiler_config, offload_params, served_model_name" in caplog.text
    with pytest.raises(ConfigError, match="masked_token_ids is not supported"):
        LLM(tmp_path, backend=BACKEND, masked_token_ids=[5])


def test_a_variable_sizes_the_cache_of_a_cpu_unless_a_setting_does(monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "3")
    assert config("--device cpu").kv_cache_memory_bytes == 3 << 30
    assert engine_config({"model": "m", "backend": "cpu"}).kv_cache_memory_bytes == 3 << 30
    assert config("--device cpu --kv-cache-memory-bytes 1G").kv_cache_memory_bytes == 1 << 30
    assert config("--device cuda").kv_cache_memory_bytes is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("VLLM_CPU_KVCACHE_SPACE", "lots"),
        ("VLLM_USE_MODELSCOPE", "True"),
        ("VLLM_MODEL_REDIRECT_PATH", "names.json"),
        ("VLLM_MAX_N_SEQUENCES", "4"),
        ("VLLM_BATCH_INVARIANT", "1"),
    ],
)
def test_a_variable_that_would_change_answers_or_security_is_refused(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=name):
        config("--device cuda")


def test_other_variables_are_named_without_their_values(monkeypatch, caplog):
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "secret")
    monkeypatch.setenv("VLLM_MAX_N_SEQUENCES", "16384")
    with caplog.at_level(logging.INFO):
        assert config("") == EngineConfig(model="m")
    assert caplog.text.endswith(": VLLM_LOGGING_LEVEL, VLLM_MAX_N_SEQUENCES\n")


def test_a_model_json_follows_the_same_table_and_a_flag_wins_over_it(tmp_path):
    fields = {"model": "m", "disable_log_requests": "true", "max_cpu_loras": 4, "enable_lora": "false", "seed": "7"}
    (tmp_path / "model.json").write_text(json.dumps(fields | {"kv_cache_dtype": "fp8"}))
    defaults = read_engine_args(tmp_path / "model.json", gpu=None)
    with pytest.raises(ConfigError, match="kv_cache_dtype is not supported"):
        read_config(parse_arguments(["serve"]), defaults)
    assert read_config(parse_arguments(["serve", "--kv-cache-dtype", "auto"]), defaults) == EngineConfig(
        model="m", seed=7
    )
