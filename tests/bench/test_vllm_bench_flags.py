"""Against the names of the real flags of vLLM's benchmark."""

import argparse
import json

import pytest
from aiohttp import web

from headrace.cli.bench.flags import add_arguments
from headrace.cli.flags.names import FlagNames
from headrace.cli.main import main
from tests.support.servers.mock_server import mock_server
from tests.support.vllm.flags import real_flags, shortenings

FLAGS = real_flags("bench")
ONCE = "--no-findings --max-concurrency 1 --num-prompts 1"
# Where vLLM takes one value, we may take one for each server.
NARGS = {"0": [0], "1": [None, "+"], "+": ["+", "*"]}


@pytest.fixture(scope="module")
def parser():
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    return parser


def test_every_flag_is_known_with_its_number_of_values(parser):
    names = FlagNames(parser)
    assert len(FLAGS) > 100
    for flag in FLAGS:
        assert parser._option_string_actions[names.full_name(flag.names[0])].nargs in NARGS[flag.count], flag


def test_every_shortening_that_vllm_takes_means_the_same(parser):
    names = FlagNames(parser)
    found = shortenings([flag for flag in FLAGS if flag.since != "retired"])
    assert len(found) > 500
    assert {short: names.full_name(short) for short in found} == found


def test_a_vllm_command_line_is_taken_with_one_note(tmp_path, caplog):
    (tmp_path / "a.json").write_text('["one", "two", "three"]')
    flags = (
        f"--disable-tqdm --trust-remote-code --dataset {tmp_path}/a.json --disable-shuffle --num-prompt 2 --best-of 1 "
        "--top_p 0.5 --top-k 3 --min-p 0.1 --presence-penalty -1 --repetition-pen 1.1 --logprobs 2 --keep-cache "
        "--endpoint-type openai --custom-output-len 7 --max-conc 1 --no-findings --hf-split train --metadata"
    )
    with mock_server() as mock:
        assert main(["bench", "serve", "--base-url", mock.url, *flags.split()]) == 0
    sampling = {"top_p": 0.5, "top_k": 3, "min_p": 0.1, "presence_penalty": -1, "repetition_penalty": 1.1}
    assert [body["prompt"] for body in mock.bodies] == ["one", "two"]
    assert mock.bodies[0].items() >= (sampling | {"logprobs": 2, "max_tokens": 7}).items()
    assert "temperature" not in mock.bodies[0]  # 0 would undo the rest
    assert caplog.messages == ["Ignoring what does not shape the load: --trust-remote-code, --hf-split"]


def test_sampling_is_put_in_each_protocols_words(bench):
    with mock_server() as mock:
        for backend in ("openai-chat", "ollama"):
            bench(mock.url, f"{ONCE} --model m --backend {backend} --logprobs 2 --repetition-penalty 1.1")
    assert [(body["logprobs"], body["top_logprobs"]) for body in mock.bodies] == [(True, 2)] * 2
    assert mock.bodies[1]["options"]["repeat_penalty"] == 1.1


def test_a_length_for_another_data_set_does_not_change_this_one(bench):
    with mock_server() as mock:
        bench(mock.url, f"{ONCE} --keep-cache --input-len 9 --custom-output-len 256 --random-range-ratio 1.0")
    assert (len(mock.bodies[0]["prompt"].split()), mock.bodies[0]["max_tokens"]) == (9, 128)


@pytest.mark.parametrize(
    "flags", ["--best-of 2", "--use-beam-search", "--ramp-up-strategy linear", "--lora-modules a b", "--self-timed"]
)
def test_a_flag_that_would_shape_the_load_is_refused_by_name(bench, flags):
    with mock_server() as mock:
        run = bench(mock.url, flags)
    assert (run.status, mock.bodies) == (1, [])
    assert f"{flags.split()[0]} is not supported: " in run.err


def test_it_waits_for_a_server_that_is_starting(bench):
    replies = iter([web.Response(status=503)])
    pages = {"/v1/models": lambda: next(replies, web.Response(text=json.dumps({"data": [{"id": "m"}]})))}
    with mock_server(pages=pages) as mock:
        assert bench(mock.url, f"{ONCE} --ready-check-timeout-sec 60").figures["completed"] == 1
